# Every family, trained for the same time and scored on the cohorts that you name; it writes results.md
trainer:
  max_time: 00:00:05:00  # the budget of each method, which alone ends its training
  max_epochs: null
  max_steps: null
tracker.mode: disabled
methods:
  - recommended
  - dae
  - ddpm
  - disyre
  - fae
  - patchcore
  - jeanzad
  - zscore
  - sae
  - slice-ae
  - {name: vae3d, extends: vae3d/vae, detectors.mean-image: null}
  - padim
  - fastflow
  - {name: vqvae-transformer, extends: vqvae-transformer, detectors.reconstruction: null}
benchmark:
  published:  # each is shown under the cohort of its name
    gliomas: the best Dice at one threshold on the T1 scans of BraTS is 0.44, by FAE.
    stroke: the best Dice at one threshold on three subsets of ATLAS is 0.19 to 0.43, by Disyre.
    ms: the best Dice at one threshold on the T1 scans of Shifts is 0.16, by Disyre.
    wmh: the best Dice at one threshold on the T1 scans of the WMH challenge is 0.13, by Disyre.
  sources: |
    The published figures are those of Frotscher, Baumgartner and Wolfers (arXiv 2512.01534), read from their figure.
    They trained eight methods on 2,976 healthy T1 scans. Their patients are not these, so the figures are a guide to the
    oracle Dice, and no ranking.

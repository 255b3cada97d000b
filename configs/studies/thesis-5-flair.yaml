# The methods against FLAIR's own brightness on WMH, by lesion label (Pinon 2024, tables V.1 and V.2)
extends: thesis-3-wmh
methods:
  - {name: vqvae-transformer, extends: paper/vqvae-transformer}
  - {name: skip-ae, extends: paper/skip-ae}
  - {name: sae, extends: paper/sae, detectors.ps: ps-margin}
  - {name: flair-intensity, extends: intensity, data.channels: [FLAIR]}

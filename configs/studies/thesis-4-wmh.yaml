# The per-scan SVM on WMH, with and without cerebrospinal fluid (Pinon 2024, tables IV.1 and IV.2)
extends: thesis-3-wmh
methods:
  - {name: vqvae-transformer, extends: paper/vqvae-transformer}
  - {name: skip-ae, extends: paper/skip-ae}
  - {name: sae, extends: paper/sae, detectors.ps: ps-margin}
  - {name: sae-ps-csf, extends: paper/sae+protocols/exclude-csf, detectors.default: ps-margin}

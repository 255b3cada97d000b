# JeanZAD against the other methods on WMH with T1 alone, by lesion label (Pinon 2024, tables V.3, V.4 and V.6)
extends: thesis-3-wmh
use: protocols/wmh-t1
methods:
  - {name: vqvae-transformer, extends: paper/vqvae-transformer}
  - {name: skip-ae, extends: paper/skip-ae}
  - {name: sae, extends: paper/sae, detectors.ps: ps-margin}
  - {name: jeanzad, extends: paper/jeanzad}
  - {name: t1-intensity, extends: intensity, detectors.default.direction: darker}
  - atlas-difference

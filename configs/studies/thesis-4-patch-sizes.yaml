# The per-scan SVM on patches of four sizes, on WMH (Pinon 2024, table IV.3)
extends: thesis-3-wmh
methods:
  - name: sae-ps
    extends: paper/sae
    detectors.default: ps-margin
    grid: {data.patch_size: [9, 15, 21, 27]}

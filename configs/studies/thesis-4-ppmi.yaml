# Reconstruction, the per-voxel SVM and the t mixture on PPMI's T1, FA and MD (Pinon 2024, IV.1.3)
extends: thesis-3-ppmi
use: protocols/ppmi-t1-dti
methods:
  - name: sae
    extends: paper/sae
    detectors: {reconstruction: reconstruction, mmst: mmst, mmst-weight: mmst-weight}

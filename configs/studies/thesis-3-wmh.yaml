# The per-voxel SVM against Pinaya and Baur on WMH, with T1 and FLAIR (Pinon 2024, tables III.5 and III.6)
use: protocols/wmh-t1-flair
shares: [4, 1, 0, 0]  # 60 and 15 of the thesis's 75 controls
methods:
  - {name: vqvae-transformer, extends: paper/vqvae-transformer}
  - {name: skip-ae, extends: paper/skip-ae}
  - {name: sae, extends: paper/sae}

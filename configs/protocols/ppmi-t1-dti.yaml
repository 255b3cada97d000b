# PPMI on T1 and the two diffusion maps (Pinon 2024, IV.1.3)
extends: paper/sae
data:
  channels: [T1w, FA, MD]
  intensity: percentile

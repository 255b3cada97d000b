# PPMI on the two diffusion maps (Pinon 2024, III.3)
extends: paper/sae
data:
  channels: [FA, MD]
  intensity: percentile

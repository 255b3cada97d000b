# VAE with more weight on the total correlation of its latents (Chen et al. 2018)
extends: vae3d/vae
model:
  regulariser:
    class_path: uad_lightning.models.TotalCorrelation

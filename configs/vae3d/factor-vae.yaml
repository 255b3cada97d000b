# VAE with a critic that estimates the total correlation of its latents (Kim and Mnih 2018)
extends: vae3d/vae
model:
  adversary:
    class_path: uad_lightning.models.FactorAdversary

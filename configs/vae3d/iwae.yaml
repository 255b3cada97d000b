# VAE trained on the importance-weighted bound (Burda et al. 2016)
extends: vae3d/vae
model:
  reduction:
    class_path: uad_lightning.models.ImportanceWeighting

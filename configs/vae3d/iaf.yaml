# VAE with inverse autoregressive flows in its posterior (Kingma et al. 2016)
extends: vae3d/vae
model:
  posterior:
    class_path: uad_lightning.models.AutoregressivePosterior

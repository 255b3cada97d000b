# VAE with ten times the weight on its KL divergence (Higgins et al. 2017)
extends: vae3d/vae
model:
  regulariser:
    class_path: uad_lightning.models.KLDivergence
    beta: 10

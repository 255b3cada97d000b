# VAE that trades its KL divergence for a maximum mean discrepancy (Zhao et al. 2019)
extends: vae3d/vae
model:
  regulariser:
    class_path: uad_lightning.models.InfoDivergence

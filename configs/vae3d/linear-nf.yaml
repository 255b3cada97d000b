# VAE with planar and radial flows in its posterior (Rezende and Mohamed 2015)
extends: vae3d/vae
model:
  posterior:
    class_path: uad_lightning.models.LinearFlowPosterior

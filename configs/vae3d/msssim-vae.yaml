# VAE that measures its reconstructions by multi-scale structural similarity (Snell et al. 2017)
extends: vae3d/vae
model:
  distance:
    class_path: uad_lightning.models.StructuralDissimilarity

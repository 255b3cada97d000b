# Auto-encoder with vector-quantised latents (van den Oord et al. 2017)
extends: vae3d/ae
model:
  posterior:
    class_path: uad_lightning.models.QuantizedPosterior

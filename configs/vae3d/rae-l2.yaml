# Regularised auto-encoder with a penalty on the decoder's weights (Ghosh et al. 2020)
extends: vae3d/ae
model:
  regulariser:
    class_path: uad_lightning.models.DecoderWeightPenalty

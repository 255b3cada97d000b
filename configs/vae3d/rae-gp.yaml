# Regularised auto-encoder with a penalty on the decoder's gradient (Ghosh et al. 2020)
extends: vae3d/ae
model:
  regulariser:
    class_path: uad_lightning.models.DecoderGradientPenalty

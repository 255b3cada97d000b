# Plain auto-encoder of whole volumes
extends: vae3d/vae
model:
  posterior:
    class_path: uad_lightning.models.PointPosterior
  regulariser:
    class_path: uad_lightning.models.NoRegulariser

# Variational auto-encoder of whole volumes (Kingma and Welling 2014), as compared by Hassanaly et al. 2023
model:
  class_path: uad_lightning.models.VolumeAutoEncoder
  network:
    class_path: uad_lightning.networks.StridedVolumeNetwork
  learning_rate: 2e-3
data:
  class_path: uad_lightning.data.VolumeDataModule
  batch_size: 6
detectors:
  default: residual
  mean-image: mean-image
trainer:
  max_epochs: 20
  precision: auto

# One SVM on the features of a pretrained ResNet-50 (Pinon 2024, III.1.3)
model:
  class_path: uad_lightning.models.ResNetFeatures
  backbone: resnet50.a1_in1k
data:
  class_path: uad_lightning.data.SliceDataModule
detectors:
  default:
    class_path: uad_lightning.detectors.Pooled
    estimator:
      class_path: uad_lightning.detectors.OneClassSVM
      standardize: false  # it would magnify the channels that hardly ever fire

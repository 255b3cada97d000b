# densenet at its published width on whole volumes, for a GPU (Pinon 2024, IV.1.3, which gives no schedule)
extends: paper/resnet3d
model:
  architecture: densenet264

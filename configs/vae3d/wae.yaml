# Wasserstein auto-encoder with a maximum mean discrepancy (Tolstikhin et al. 2018)
extends: vae3d/ae
model:
  regulariser:
    class_path: uad_lightning.models.MeanDiscrepancy

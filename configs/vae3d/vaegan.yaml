# VAE with a critic of volumes, whose features also measure its reconstructions (Larsen et al. 2016)
extends: vae3d/vae
model:
  adversary:
    class_path: uad_lightning.models.VolumeAdversary

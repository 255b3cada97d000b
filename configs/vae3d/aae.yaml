# Adversarial auto-encoder: a critic pulls its latents to the prior (Makhzani et al. 2015)
extends: vae3d/vae
model:
  regulariser:
    class_path: uad_lightning.models.NoRegulariser
  adversary:
    class_path: uad_lightning.models.PriorAdversary

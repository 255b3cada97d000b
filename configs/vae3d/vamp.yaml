# VAE whose prior is a mixture of the posteriors of learnt pseudo-inputs (Tomczak and Welling 2018)
extends: vae3d/vae
model:
  prior:
    class_path: uad_lightning.models.VampPrior
    pseudo_inputs: 10

# Every method for textures with its quick preset, on one category of pictures
methods:
  - {name: sae, extends: sae, data.colocated: false, detectors: {default: pooled, reconstruction: reconstruction}}
  - {name: jeanzad, extends: jeanzad-15, data.colocated: false, detectors.default: pooled}
  - vqvae-patch
  - resnet-ocsvm
  - padim
  - {name: padim-random, extends: padim, model.pretrained: false}
  - fastflow
  - {name: fastflow-random, extends: fastflow, model.pretrained: false}

# Every unsupervised method of the thesis with its quick preset, and the detectors on the siamese auto-encoder
data.levelling: false  # as in the thesis
methods:
  - name: sae
    extends: sae
    detectors:
      reconstruction: reconstruction
      ps: ps
      pooled: pooled
      ps-binned: ps-binned
      loc-binned: loc-binned
      ps-ensemble: ps-ensemble
      csvdd-ps: csvdd-ps
      csvdd-loc: csvdd-loc
      csvdd-ensemble: csvdd-ensemble
      mmst: mmst
      mmst-weight: mmst-weight
      gaussian-loc: gaussian-loc
  - jeanzad-15
  - vsae
  - sae-coords
  - vsae-coords
  - {name: new2, extends: encoders/new2}
  - {name: alaverdyan, extends: encoders/alaverdyan}
  - {name: residual, extends: encoders/residual}
  - {name: channel, extends: encoders/channel}
  - {name: fully-connected, extends: encoders/fully-connected}
  - {name: patch-9, extends: encoders/patch-9}
  - {name: patch-21, extends: encoders/patch-21}
  - {name: patch-27, extends: encoders/patch-27}
  - {name: patch-63, extends: encoders/patch-63}
  - {name: cubes, extends: encoders/cubes}
  - vqvae-patch
  - slice-ae
  - skip-ae
  - vqvae-transformer
  - resnet-ocsvm
  - padim
  - fastflow
  - {name: intensity, extends: intensity, detectors.darker: {class_path: uad_lightning.detectors.Intensity, direction: darker}}
  - atlas-difference
  - zscore

# Concentric SVDD, calibration and ensembles on WMH (Pinon 2024, tables IV.4 to IV.7)
extends: thesis-3-wmh
methods:
  - name: sae
    extends: paper/sae
    detectors:
      ps: ps-margin
      ps-ensemble: ps-ensemble
      csvdd-ps: csvdd-ps
      csvdd-ensemble: csvdd-ensemble
      csvdd-loc: csvdd-loc
      csvdd-loc-raw:
        class_path: uad_lightning.detectors.PerVoxel
        estimator: {class_path: uad_lightning.detectors.ConcentricSVDD, levels: 12, output: distance}

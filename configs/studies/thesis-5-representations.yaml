# The variational term and coordinates, on WMH with T1 alone (Pinon 2024, table V.5)
extends: thesis-5-t1
data.batch_size: 500
detectors.ps: ps-margin
methods:
  - {name: sae, extends: paper/sae}
  - {name: sae-coords, extends: paper/sae+sae-coords}
  - {name: vsae, extends: paper/sae+vsae}
  - {name: vsae-coords, extends: paper/sae+sae-coords+vsae}

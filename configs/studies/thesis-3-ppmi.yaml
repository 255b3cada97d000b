# Maps of Parkinson's disease from patches and from whole slices, on PPMI's FA and MD (Pinon 2024, III.3)
use: protocols/ppmi-dti
folds: 4  # each tests a quarter of the controls, as the thesis's ten overlapping folds do
shares: [1, 0, 0]
methods:
  - name: sae
    extends: paper/sae+encoders/alaverdyan
    data.batch_size: 500
    detectors.reconstruction: reconstruction
  - {name: slice-ae, extends: paper/slice-ae}

# The WMH challenge on T1 and FLAIR, without cerebellum and brain stem, by hospital and label (Pinon 2024, III.2, IV, V.1)
extends: paper/sae
data:
  channels: [T1w, FLAIR]
  intensity: minmax
  exclude_regions: [cerebellum, brain-stem]
  lesion_labels: [1, 2]

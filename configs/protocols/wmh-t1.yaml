# The WMH challenge on T1 alone, without cerebellum and brain stem, by hospital and label (Pinon 2024, V)
extends: paper/sae
data:
  channels: [T1w]
  intensity: minmax
  exclude_regions: [cerebellum, brain-stem]
  lesion_labels: [1, 2]

# The mixture of mmst, scored by the weight that it gives to a voxel
extends: mmst
estimator:
  output: weight

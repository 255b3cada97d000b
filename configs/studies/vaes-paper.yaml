# The 17 VAEs with the schedule and sizes of Hassanaly et al. 2023, for scans of 80×96×80 voxels on a GPU
extends: vaes
use: paper/vae3d

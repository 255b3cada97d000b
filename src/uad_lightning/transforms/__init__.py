"""Random changes to whole batches `[n, channels, z, y, x]`, on their device: other scanners, anatomy and lesions.

The scanner and anatomy transforms suit any model, through `data.transforms`. `RandLesions` also gives labels, and so
is called from a model's `losses`. All are found here, by their short paths.
"""

from uad_lightning.core.catalogue import finder

__getattr__ = finder(__name__)

"""Tables, image files and data modules.

The data modules are imported on first use, so that reading tables and images does not import torch.
"""

from uad_lightning.core.catalogue import finder

__getattr__ = finder(__name__)

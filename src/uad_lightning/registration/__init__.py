"""From raw scans to one grid: brain masks, bias correction, registration and SUVR.

SimpleITK, antspyx and deepbet are imported only when a scan needs them, so a `Recipe` is quick to read and store.
"""

from uad_lightning.core.channels import anchor_channel
from uad_lightning.registration.new_scan import Registration, register_scan
from uad_lightning.registration.recipe import Recipe
from uad_lightning.registration.transforms import Transforms

__all__ = ["Recipe", "Registration", "Transforms", "anchor_channel", "register_scan"]

"""The optional packages that preprocessing runs on."""

import os
from typing import Any

from uad_lightning.core import extras


def load(name: extras.Package) -> Any:
    # ITK reads this once, on first use. With more threads its sums come in any order, and results differ each time.
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    return extras.load(name)

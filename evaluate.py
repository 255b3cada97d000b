"""The same as `uad evaluate`."""

import sys

from uad_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))

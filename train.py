"""The same as `uad train`."""

import sys

from uad_lightning.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

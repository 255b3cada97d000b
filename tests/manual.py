"""Reads the manual's pages, and follows them as a reader would.

A code block with a `title` is a file to save under that name. One in `sh` holds commands to run, and one in `text` is
only shown.
"""

import os
import re
import shlex
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

from phantoms import QUICK, flags

from uad_lightning.cli import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
Block = namedtuple("Block", "language title text")


def read(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(*found) for found in BLOCK.findall(read(page))]


def commands(text):
    """The lines of a block, with those that end in a backslash joined to the next."""
    return re.sub(r"\\\n\s*", "", text).splitlines()


def code(page, language):
    """The text of each block that is not a file."""
    return [block.text for block in blocks(page) if (block.language, block.title) == (language, "")]


def files(page):
    return {block.title: block.text for block in blocks(page) if block.title}


def budget(steps, batch_size=4):
    """The flags for two epochs of so many steps."""
    return flags(QUICK | {"data.steps_per_epoch": steps, "data.batch_size": batch_size})


def run(line):
    """A plain `uad` command runs in this process, which saves importing torch. Any other gets a shell."""
    program, *words = shlex.split(line)
    if program == "uad" and "--trainer.devices" not in words:
        assert main(words) == 0, line
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(line, shell=True, check=True, timeout=900, env=os.environ | {"PATH": path})


def follow(page, added=None, instead=None):
    """Save the page's files and run its commands in the working folder, then look for the results that it names.

    `added` gives more words for each command that has a certain word, such as `train`. `instead` replaces text.
    """
    for block in blocks(page):
        text = block.text
        for old, new in (instead or {}).items():
            text = text.replace(old, new)
        if block.title:
            Path(block.title).write_text(text, encoding="utf-8")
        elif block.language == "sh":
            for line in commands(text):
                more = [word for key, words in (added or {}).items() if key in line.split() for word in words]
                run(f"{line} {shlex.join(more)}")
    for path in re.findall(r"`([a-z][\w-]*/[\w/-]+\.(?:html|md|tsv|nii\.gz))`", read(page)):
        assert Path(path).is_file(), path

"""What a channel's name says about its images."""

import re
from collections.abc import Iterable
from typing import Literal

Kind = Literal["t1", "mri", "unknown", "quantitative", "pet"]

_WORDS: dict[Kind, str] = {
    "pet": r"pet|suvr?|(18f|11c)?(fdg|pib|av45|av1451|fbb|fbp|fmm)(pet)?|amyloid|tau",
    "quantitative": r"\w*map|fa|md|ad|rd|adc|mk|cbf|cbv|qsm|mtr|mtsat|r[12]|q(t1|t2)|ct|gm|wm|csf|unit1|mp2rage",
    "mri": r"(3d)?(t2(star)?w?|flair|t2flair)|pdw?|swi|dwi|b0|dir|flash",
    "t1": r"(3d)?t1w?(ce|c|gd)?|mprage|spgr",
}
"""The first kind with a word of the name wins, so `T1_map` is quantitative."""
_ANCHORS: tuple[Kind, ...] = ("t1", "mri", "unknown", "quantitative", "pet")


def channel_kind(name: str) -> Kind:
    words = re.findall(r"[a-z0-9]+", name.casefold())
    for kind, pattern in _WORDS.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return kind
    return "unknown"


def has_bias_field(name: str) -> bool:
    """Whether the channel is known to be weighted MRI. Correcting anything else would flatten real signal."""
    return channel_kind(name) in ("t1", "mri")


def anchor_channel(channels: Iterable[str]) -> str:
    """The channel that is registered, and that the others follow: the first T1, else the first of the sharpest kind."""
    return min(channels, key=lambda name: _ANCHORS.index(channel_kind(name)))

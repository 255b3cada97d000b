"""The frames of a PET series and their timing, from its files' headers.

dcm2niix orders frames by their instance numbers, splits those of some scanners, and gives wrong times past midnight or
where all frames carry one acquisition time. So it is given one frame at a time.
"""

from collections import defaultdict

import numpy as np

from uad_lightning.io.dicom import Series, Slice, slice_places
from uad_lightning.io.frames import Timing

OVERLAP_SECONDS = 2
"""Clocks are rounded, so a frame may seem to begin this long before the last one ends."""


def frames_of(series: Series) -> list[list[Slice]]:
    """The files of each frame, in order of time. Any series but dynamic PET with a file for each slice is one frame."""
    if series.tag("Modality") != "PT" or (places := slice_places(series)) is None:
        return [list(series.slices)]
    stacks = defaultdict(list)
    for place, one in zip(places, series.slices, strict=True):
        stacks[place].append(one)

    def when(one: Slice) -> tuple[float, ...]:
        return series.since_start(one) or 0, one.reference or 0, one.number or 0

    return [list(frame) for frame in zip(*(sorted(stack, key=when) for stack in stacks.values()), strict=True)]


def timing_of(series: Series, frames: list[list[Slice]]) -> Timing | None:
    """Frames whose acquisition times are missing, or would make them overlap, follow one another."""
    durations = np.array([frame[0].duration or 0 for frame in frames]) / 1000
    starts = np.array([min(series.since_start(one) or 0 for one in frame) for frame in frames])
    if (np.diff(starts) < durations[:-1] - OVERLAP_SECONDS).any():
        starts = np.cumsum(durations) - durations
    return Timing.of({"FrameTimesStart": starts - starts[0], "FrameDuration": durations} | series.decay)

"""The timing of a PET scan, and the weight of each frame in the one volume that stands for it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.wording import when_training

Window = tuple[float, float]
"""A start and an end, in minutes after the injection."""

ALL_FRAMES: Window = (-math.inf, math.inf)
"""For checking or showing a file, where the choice of frames does not matter."""
EARLY_MINUTES = 10
"""Frames that start sooner after the injection show the tracer's delivery, and not its uptake."""
STATIC_MINUTES, STATIC_RATIO = 40, 2
"""A late scan is no longer than this, and its longest frame is at most so many times its shortest."""
MIN_COVERED = 0.5
HALF_LIVES = {"11": 1222.0, "13": 598.0, "15": 122.2, "18": 6586.0, "68": 4063.0}
"""Those of carbon, nitrogen, oxygen, fluorine and gallium in seconds, by the mass number that every spelling has."""


@dataclass(frozen=True)
class Timing:
    """Each frame's start and duration in seconds. `injection` is on the same clock, if it is known.

    `half_life` is that of the voxels' values: infinite if they are corrected for decay, and `None` if it is unknown.
    """

    starts: tuple[float, ...]
    durations: tuple[float, ...]
    injection: float | None
    half_life: float | None

    @classmethod
    def of(cls, sidecar: Mapping[str, Any]) -> Self | None:
        """From the fields of BIDS. Frames with durations but no starts follow one another from `ScanStart`."""
        try:
            durations = np.array(sidecar["FrameDuration"], float).ravel()
            following = np.cumsum(durations) - durations + (_number(sidecar.get("ScanStart")) or 0)
            starts = np.array(sidecar.get("FrameTimesStart", following), float).ravel()
        except (KeyError, TypeError, ValueError):
            return None
        if len(durations) == 1:
            durations = durations.repeat(len(starts))
        if len(starts) != len(durations) or not (np.isfinite(starts + durations) & (durations > 0)).all():
            return None
        injection = _number(sidecar.get("InjectionStart"))
        return cls(tuple(starts.tolist()), tuple(durations.tolist()), injection, _half_life(sidecar))

    @property
    def minutes(self) -> Window | None:
        """From the first frame's start to the last one's end, if the injection's time is known."""
        if self.injection is None:
            return None
        end = max(map(sum, zip(self.starts, self.durations, strict=True)))
        return (min(self.starts) - self.injection) / 60, (end - self.injection) / 60

    def starting(self, delay: float | None) -> Self:
        """With its first frame `delay` seconds after the injection, or after an injection whose time is unknown."""
        return replace(self, injection=None if delay is None else min(self.starts, default=0) - delay)


def frame_weights(path: Path, frames: int, timing: Timing | None, window: Window | None) -> np.ndarray:
    """The share of each of the `frames` in their mean over time, which is taken within `window` if there is one."""
    if frames == 1:
        _require_timely(path, timing, window)
        return np.ones(1)
    if timing is None or len(timing.starts) != frames:
        found = "with no usable timing" if timing is None else f"but the timing of {len(timing.starts)} is given"
        raise UserError(
            f"{path} is a series of {frames} frames, {found}, so they cannot be combined. For PET, give each frame's "
            "FrameTimesStart and FrameDuration in a JSON sidecar of a NIfTI file. Otherwise, give one 3D volume."
        )
    starts = (np.array(timing.starts) - (timing.injection or 0)) / 60
    lengths = np.array(timing.durations) / 60
    first, last = starts.min(), (starts + lengths).max()
    origin = "the injection" if timing.injection is not None else "time zero, as the injection's time is not recorded"
    span = f"Its frames run from {first:.3g} to {last:.3g} minutes after {origin}."
    looks_late = last - first <= STATIC_MINUTES and lengths.max() <= STATIC_RATIO * lengths.min()
    undated = timing.injection is None and looks_late
    if window is None and first < EARLY_MINUTES and not undated:
        raise UserError(
            f"{path} starts at the injection, so a time window is needed: early frames show blood flow and not "
            f"uptake. {span} Choose the minutes to average with `uad preprocess --time-window START END`, such as "
            "30 60 for FDG. It also goes with --like RUN."
        )
    start, end = window or ALL_FRAMES
    shares = (np.minimum(starts + lengths, end) - np.maximum(starts, start)).clip(min=0)
    if math.isfinite(end) and shares.sum() < MIN_COVERED * (end - start):
        if undated:  # Like a single frame, it was timed by whoever acquired it.
            return lengths / lengths.sum()
        raise UserError(
            f"{path} covers less than half of the time window, which is {start:g} to {end:g} minutes. {span} "
            "Check its timing. To use it all the same, give the mean of its frames as one volume."
            + when_training("choose another window with `uad preprocess --time-window START END`")
        )
    return shares / shares.sum()


def decay_factors(path: Path, frames: int, timing: Timing | None) -> np.ndarray:
    """What corrects each of the `frames` for decay, to the start of the first. A single frame needs no correction."""
    if frames == 1 or timing is None or timing.half_life == math.inf:
        return np.ones(frames)
    if timing.half_life is None:
        raise UserError(
            f"{path} is not corrected for decay, and its half-life is not recorded, so its later frames would count "
            "too little. Give the corrected series, or a NIfTI file whose JSON sidecar has the RadionuclideHalfLife "
            "in seconds."
        )
    starts, durations = math.log(2) / timing.half_life * np.array([timing.starts, timing.durations])
    return np.exp(starts - starts.min()) * durations / -np.expm1(-durations)


def _require_timely(path: Path, timing: Timing | None, window: Window | None) -> None:
    """A single frame cannot be cut to a window, so its middle must lie there.

    One volume with the timing of several frames is their mean, over minutes that are not recorded.
    """
    if timing is None or len(timing.starts) != 1 or timing.minutes is None:
        return
    first, last = timing.minutes
    span = f"{path} is one frame, from {first:.3g} to {last:.3g} minutes after the injection"
    remedy = "To use it all the same, give it as a NIfTI file whose JSON sidecar has no InjectionStart."
    if window is None and first < EARLY_MINUTES:
        raise UserError(
            f"{span}, so it shows blood flow and not uptake. Give a later scan or, if blood flow is meant, name its "
            f"minutes with `uad preprocess --time-window START END`. {remedy}"
        )
    if window and not window[0] < (first + last) / 2 < window[1]:
        raise UserError(
            f"{span}, but the time window is {window[0]:g} to {window[1]:g} minutes. Give a scan from those minutes. "
            f"{remedy}"
        )


def _half_life(sidecar: Mapping[str, Any]) -> float | None:
    """Older versions of dcm2niix write only DICOM's DecayCorrection. A scan that says nothing counts as corrected."""
    corrected = sidecar.get("ImageDecayCorrected", sidecar.get("DecayCorrection") != "NONE")
    if str(corrected).casefold() != "false":
        return math.inf
    if (stated := _number(sidecar.get("RadionuclideHalfLife")) or 0) > 0:
        return stated
    return HALF_LIVES.get(re.sub(r"\D", "", str(sidecar.get("TracerRadionuclide"))))


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None

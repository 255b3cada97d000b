"""Which of the submitted scans a run cannot score, found before the long work so that the others can go on."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from uad_lightning.cohort.checks import file_faults, scan_faults
from uad_lightning.cohort.prepared import REGISTER, preparation_faults
from uad_lightning.cohort.scans import NAME_THE_LABELS
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.frames import Window
from uad_lightning.io.images import read_timing, require_window
from uad_lightning.io.progress import log
from uad_lightning.runs.folder import Run

Refusals = Mapping[str, Sequence[str]]
"""The faults of each scan that has any, by its name."""


def find_refusals(run: Run, records: Sequence[ScanRecord], register: bool) -> Refusals:
    """Why the run cannot score each faulty scan. Before registration, only a raw scan's files can be checked."""
    if register:
        if run.grid.is_picture:
            raise UserError(
                f"--register is for 3D brain scans, but {run.name} was trained on 2D pictures. Leave it out."
            )
        run.recipe.require_packages()
        found = file_faults(records, run.reader)
    else:
        reference = None if run.config.evaluation.allow_unlike else run.reference
        checked = scan_faults(list(map(run.reference.adopt, records)), run.reader, run.grid, reference)
        window = run.manifest["recipe"].get("time_window")
        found = (
            faults or (list(_window_faults(record, window)) if window else [])
            for record, faults in zip(records, checked, strict=True)
        )
    refusals = {
        record.name: preparation_faults(record) or faults for record, faults in zip(records, found, strict=True)
    }
    return {name: faults for name, faults in refusals.items() if faults}


def _window_faults(record: ScanRecord, window: Window) -> Iterator[str]:
    """Only the raw scans' route takes the frames of the controls' time window. A single frame must lie in it."""
    for path in record.channels.values():
        if read_timing(path):
            yield f"{path} has several frames, which must be averaged as the controls' were. {REGISTER}"
            continue
        try:
            require_window(path, window)
        except UserError as error:
            yield str(error)


def all_faults(refusals: Refusals) -> Iterator[str]:
    return chain.from_iterable(refusals.values())


def lacks_label_settings(records: Sequence[ScanRecord], refusals: Refusals) -> bool:
    """Whether the settings fail to explain the lesion masks. One odd mask among several is only a bad file."""
    odd = sum(any(fault.endswith(NAME_THE_LABELS) for fault in faults) for faults in refusals.values())
    return odd > 1 or odd == sum(record.lesion is not None for record in records) == 1


def announce(refusals: Refusals, submitted: int) -> None:
    if 0 < len(refusals) < submitted:
        log.info("%d of %d scans cannot be scored. The others go on, and the reasons follow.", len(refusals), submitted)

"""`uad presets`."""

from uad_lightning.runs.sources import DETECTORS, PRESETS, preset_files


def presets(detectors: bool = False) -> dict[str, str]:
    """The presets' one-line descriptions, by name. With `detectors`, those that `fit` takes instead."""
    files = preset_files(DETECTORS if detectors else PRESETS)
    return {name: path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ") for name, path in files.items()}

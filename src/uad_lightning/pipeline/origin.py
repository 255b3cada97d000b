"""What an evaluation stores about its run, so that it can be compared wherever it lies."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import yaml

from uad_lightning.core.files import digest
from uad_lightning.core.layout import CONFIG, DETECTOR_FOLDER, DETECTOR_MANIFEST, FUSION, MANIFEST, read_versioned

INCIDENTAL = {
    "data": ("subjects", "cache_dir"),
    "trainer": ("accelerator", "enable_progress_bar", "log_every_n_steps"),
}
"""With the seed and the `tracker` and `evaluation` sections, the settings that do not make another method."""
READER = ("lesion_labels", "ignore_labels", "exclude_regions")
"""The settings that decide which voxels count, and as what."""


@dataclass(frozen=True)
class Origin:
    """These are entries of `results.json`.

    Attributes:
        run: Where the run was, relative to the evaluation.
        seed: The run's. A fusion has none.
        method: A digest of the run's settings apart from the seed, and of the files that it learnt from.
        reader: The settings with which scans and masks were read.
        detectors: A digest of each one's settings.
        scales: The scores at which each detector's colours start and saturate.
    """

    run: str | None = None
    run_id: str | None = None
    seed: int | None = None
    method: str | None = None
    channels: list[str] | None = None
    reader: dict[str, Any] = field(default_factory=dict)
    detectors: dict[str, str] = field(default_factory=dict)
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path, identity: dict[str, Any]) -> Self:
        """An older evaluation stored none of this, so it is read from the run around it, if there is one."""
        if "seed" in identity:
            return cls(**{one.name: identity[one.name] for one in fields(cls) if one.name in identity})
        for parent in folder.resolve().parents:
            if (parent / MANIFEST).is_file():
                weights = {manifest.get("weights") for manifest in _manifests(parent).values()}
                own = identity.get("weights") in weights or (folder / DETECTOR_FOLDER).is_dir()
                return cls.in_files(folder, parent) if own or not weights else cls()
        return cls()

    @classmethod
    def in_files(cls, folder: Path, run: Path) -> Self:
        """As the run's files have it. They are read as plain JSON and YAML, so no class of theirs is loaded."""
        manifest, config = read_versioned(run / MANIFEST), _config(run)
        fitted, fused = _manifests(run) | _manifests(folder), (folder / FUSION).is_file()
        return cls(
            run=Path(os.path.relpath(run.resolve(), folder.resolve())).as_posix(),
            run_id=manifest.get("id"),
            seed=None if fused else config.get("seed"),
            method=None if fused else digest([_recipe(config), manifest.get("channels"), manifest.get("used_files")]),
            channels=manifest.get("channels"),
            reader={name: value for name, value in config.get("data", {}).items() if name in READER},
            detectors={name: digest(one["method"]) for name, one in fitted.items()},
            scales={name: tuple(one["calibration"]["scale"]) for name, one in fitted.items()},
        )

    def find_run(self, folder: Path) -> Path | None:
        """The run, if it is still where it was relative to `folder`, or is around it."""
        places = [(folder / self.run).resolve(), *folder.resolve().parents] if self.run else []
        runs = (place for place in places if (place / MANIFEST).is_file())
        return next((run for run in runs if read_versioned(run / MANIFEST).get("id") == self.run_id), None)


def _manifests(folder: Path) -> dict[str, dict[str, Any]]:
    paths = sorted(folder.glob(f"{DETECTOR_FOLDER}/*/{DETECTOR_MANIFEST}"))
    return {path.parent.name: read_versioned(path) for path in paths}


def _config(run: Path) -> dict[str, Any]:
    """The run's settings, or none if they cannot be read."""
    with suppress(OSError, yaml.YAMLError):
        config = yaml.safe_load((run / CONFIG).read_bytes())
        return config if isinstance(config, dict) else {}
    return {}


def _recipe(config: dict[str, Any]) -> str:
    recipe = {name: part for name, part in config.items() if name not in ("seed", "tracker", "evaluation")}
    for section, names in INCIDENTAL.items():
        recipe[section] = {name: value for name, value in recipe.get(section, {}).items() if name not in names}
    return yaml.safe_dump(recipe)

"""Copying what a run needs to score scans, and nothing that it knows of its subjects."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from uad_lightning.config import sources
from uad_lightning.config.identity import LOCAL_DEFAULTS
from uad_lightning.config.run import Config, resolve_config
from uad_lightning.config.schema import Part, dump
from uad_lightning.config.tracking import TrackerSettings
from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.core.errors import UserError
from uad_lightning.io.checksums import checksums, with_checksum
from uad_lightning.io.files import atomic, discard_drafts, write_json, write_text
from uad_lightning.io.stored import CONFIG, FORMAT, MANIFEST, REFERENCE, SUBJECTS, read_versioned
from uad_lightning.runs.folder import Run
from uad_lightning.runs.manifests import read_detector_manifest
from uad_lightning.runs.starting import trained_settings
from uad_lightning.runs.store import DetectorStore
from uad_lightning.runs.weights import Weights, bare_checkpoint, state_digest

NOTICES = ("README.md", "LICENSE")
"""A model card and a licence, which stay with the weights."""
MAX_COMPRESSED_BYTES = 2**25
"""A larger detector stays uncompressed, so that it can be memory-mapped."""


def is_new(out: Path, run_id: str) -> bool:
    """Whether `out` is free for the run with this id, or else holds it already. Anything else is refused."""
    if out.is_dir() and (out / MANIFEST).is_file() and read_versioned(out / MANIFEST).get("id") == run_id:
        return False
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already, and is not an empty folder. Choose another --out.")
    return True


@contextmanager
def new_run(source: Run, out: Path, config: Config, entries: dict[str, Any]) -> Iterator[Run]:
    """Yield a draft with the reference of `source`, to be given weights and detectors. It becomes `out` once whole.

    Its manifest has `entries`, and of the source's only what scoring needs.
    """
    _ = source.reference  # This verifies it, so that the new checksums vouch for no damage.
    with atomic(out.resolve()) as draft:
        shutil.copytree(source.path / REFERENCE, draft / REFERENCE, copy_function=shutil.copyfile)
        (draft / REFERENCE).chmod(draft.stat().st_mode)  # An installed package may be read-only.
        for name in NOTICES if source.exported or source.pretrained else ():
            if (source.path / name).is_file():
                shutil.copyfile(source.path / name, draft / name)
        manifest = {
            "format": FORMAT,
            "version": version("uad_lightning"),
            "finished": True,
            **{name: source.manifest[name] for name in ("channels", "grid", "recipe")},
            "settings": trained_settings(config),
            "checksums": checksums(draft, f"{REFERENCE}/*"),
            "training_controls": source.training_controls,
            "pretrained": source.pretrained,
            **entries,
        }
        write_text(draft / CONFIG, config.to_yaml())
        write_json(draft / MANIFEST, with_checksum(manifest))
        yield Run(draft, config, manifest)
    discard_drafts(out.resolve())


def public_config(run: Run) -> Config:
    """Its settings without paths, and without the names that it has in wandb. Its weights need no file any more.

    What only training needed from other packages is left out too, since any of its arguments may be a path or a key.
    """
    tree = dump(run.config.on(run.grid))
    tree["model"] |= {name: None for name in sources.MODEL_PATH_SETTINGS if name in tree["model"]}
    tree["trainer"] = dump(replace(run.config.trainer, callbacks=(), logger=(), others=TrainerSettings.others))
    if transforms := run.config.data.settings.get("transforms"):
        tree["data"]["transforms"] = dump([one for one in transforms if isinstance(one, Part)])
    config = resolve_config(tree, LOCAL_DEFAULTS, trust=True)  # These are the classes that were loaded.
    data = replace(config.data, settings=config.data.settings | {"subjects": Path(SUBJECTS)})
    return replace(config, data=data, tracker=TrackerSettings(mode=run.config.tracker.mode))


def write_weights(weights: Weights, run: Run) -> Weights:
    """Write them compressed, without the optimiser's state, and with zeros in place of any that hold a scan."""
    state, plain = weights.model.state_dict(), BytesIO()
    state.update({name: torch.zeros_like(state[name]) for name in weights.model.weights_from_scans})
    torch.save(bare_checkpoint(weights.model, state), plain)
    run.best_checkpoint.parent.mkdir()
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(run.best_checkpoint, "w") as compressed:
        for name in source.namelist():
            compressed.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return replace(weights, digest=state_digest(state))


def copy_shards(source: DetectorStore, target: DetectorStore) -> int:
    """Copy a detector's verified arrays, compressed unless they are large, and return the number of shards."""
    count = len(source.manifest()["shards"])
    small = sum(array.nbytes for shard in source.shards(count) for array in shard.values()) <= MAX_COMPRESSED_BYTES
    for index, shard in enumerate(source.shards(count)):
        target.write_shard(index, partial(dict, shard), compressed=small)
    return count


def copy_detector(source: DetectorStore, target: DetectorStore) -> None:
    count = copy_shards(source, target)
    target.write_manifest(read_detector_manifest(source.folder) | target.fingerprints, count)

"""What the suite runs, all of it discovered, and the settings that make it small."""

import inspect
from functools import cache

import pytest
from phantoms import QUICK

from uad_lightning.config.run import load_config, load_detector
from uad_lightning.config.schema import dump
from uad_lightning.config.sources import preset_files, read_yaml
from uad_lightning.core.catalogue import components
from uad_lightning.data.module import CohortDataModule
from uad_lightning.models import Model
from uad_lightning.workflows.presets import presets

# The protocols need named channels or MNI space, and have their own tests.
PRESETS = [name for name in presets() if not name.startswith("protocols/")]
DETECTORS = list(presets(detectors=True))

LARGEST = {
    "widths": 16,
    "width": 8,
    "max_side": 16,
    "code_size": 8,
    "codes": 32,
    "latent_size": 16,
    "residual_blocks": 0,
    "transformer_width": 32,
    "transformer_depth": 2,
    "flow_steps": 2,
    "attention_levels": 2,
    "blocks": 1,
    "scored_count": 8,
    "trained_steps": 250,
    "restoration_steps": 2,
    "candidates": 4000,
    "samples": 2000,
    "components": 3,
    "max_dimensions": 2,  # mmst-weight finds only what is unusual along every axis.
    "levels": 3,  # They need 2·(3 + 1) of the nine controls.
    "median_size": 3,  # A wider filter would erase the lesion, which is two slices thick.
}
SMALLEST = {"learning_rate": 1e-3, "transformer_learning_rate": 1e-3, "scale": 5, "discount": 1}
FORCED = {"pretrained": False, "optimizer": "muon"}
"""These three go by a setting's name, in whichever component has it."""

STEPS, STEPS_IN_TWO_STAGES, STEPS_WITH_LABELS = 60, 200, 10
UNREAD = {"data.subjects": "unread.tsv"}


def concrete(package, base):
    found = components(f"uad_lightning.{package}").items()
    return {name: kind for name, kind in found if issubclass(kind, base) and not inspect.isabstract(kind)}


MODELS, DATA_MODULES = concrete("models", Model), concrete("data", CohortDataModule)


@cache
def config_of(preset):
    return load_config(preset, UNREAD)


@cache
def detector_of(name):
    part = load_detector(name, {}, trust=False)
    return load_detector(part, shrunk(dump(part)), trust=False)


def shrunk(tree, where=""):
    """The overrides that make the components in `tree` small and quick to learn."""
    changes = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            changes |= shrunk(value, f"{where}{name}.")
        elif value is None:
            continue
        elif name in FORCED:
            changes[where + name] = FORCED[name]
        elif name in SMALLEST:
            changes[where + name] = max(value, SMALLEST[name])
        elif name in LARGEST:
            limit = LARGEST[name]
            changes[where + name] = [min(one, limit) for one in value] if isinstance(value, list) else min(value, limit)
    if "widths" in tree and "strides" not in tree:  # Each level then halves the image, and cells must stay small.
        changes[f"{where}widths"] = changes[f"{where}widths"][:2]
    if "layers" in tree and not tree.get("features"):  # All of a later layer's cells are wider than the lesion.
        changes[f"{where}layers"] = [min(layer, 1) for layer in tree["layers"]]
    return changes


def settings_for(preset, changes=None, steps=None):
    """One short epoch, so that the last weights are the best. By default it is long enough to find the lesion."""
    config = load_config(preset, UNREAD | changes) if changes else config_of(preset)
    if steps is None:
        usual = STEPS_WITH_LABELS if config.model.kind.supervised else STEPS
        steps = STEPS_IN_TWO_STAGES if "first_stage" in config.model.settings else usual
    schedule = {"trainer.max_epochs": 1, "data.steps_per_epoch": steps, "data.validation_steps": 1}
    batch = {"data.batch_size": min(config.data.settings["batch_size"], QUICK["data.batch_size"])}
    return QUICK | schedule | batch | {"evaluation.after_training": "none"} | (changes or {}) | shrunk(dump(config))


def plainest(names):
    return min(
        names,
        key=lambda name: (name.startswith("paper/"), "extends" in read_yaml(preset_files()[name]), len(name), name),
    )


def preset_with(model):
    """The plainest preset of a model class. For a class that has none, that of a subclass, with what changes it."""
    if own := [name for name in PRESETS if config_of(name).model.kind is MODELS[model]]:
        return plainest(own), {}
    related = [name for name in PRESETS if issubclass(config_of(name).model.kind, MODELS[model])]
    assert related, f"Add a preset with {model} to configs/."
    return plainest(related), {"model.class_path": f"uad_lightning.models.{model}"}


def family(preset):
    """A paper's schedule belongs with the short preset of its name."""
    config = config_of(short if (short := preset.removeprefix("paper/")) in PRESETS else preset)
    return config.model.kind, config.detectors["default"].kind


IN_CI = {plainest([name for name in PRESETS if family(name) == kind]) for kind in set(map(family, PRESETS))}
"""One preset for each model class and kind of detector that go together."""

every_preset = pytest.mark.parametrize(
    "preset", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in PRESETS]
)

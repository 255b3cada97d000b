"""Brings what an earlier format stored up to date, in memory. The files stay as they are.

A stored config names every setting of its day. A setting that came later would take today's default, and so change
the run's maps or verdicts. To prevent that, give it a line in `ADDED_SETTINGS`.
"""

from typing import Any

Tree = dict[str, Any]

_PATCH_MODELS = (
    "PatchAutoEncoder",
    "StructuredAutoEncoder",
    "SiameseAutoEncoder",
    "JeanZAD",
    "QuantizedPatchAutoEncoder",
)

ADDED_SETTINGS: dict[int, dict[str, Tree]] = {
    2: {
        "postprocess": {"extent_weight": 0.0, "outline_at": None},
        "uad_lightning.models.LesionSegmenter": {"standard_contrast": False, "disease_share": 0.0, "network": None},
        "data": {"transforms": [], "levelling": False},
        "trainer": {"accumulate_grad_batches": 1, "callbacks": []},
        **{f"uad_lightning.models.{name}": {"network": None} for name in ("SliceAutoEncoder", "Classifier")},
        **{f"uad_lightning.models.{name}": {"terms": []} for name in _PATCH_MODELS},
    },
}
"""For each format, the settings that it added, with the values that keep the behaviour of the formats before it.

They are listed under the class path that has them, such as `uad_lightning.models.LesionSegmenter`, or under the name
of their section, such as `postprocess` or `data`.
"""


def upgrade_config(config: Tree, stored_format: int) -> Tree:
    """The settings of a run, or of one detector with its post-processing, that were stored in `stored_format`."""
    for number, added in sorted(ADDED_SETTINGS.items()):
        if number > stored_format:
            config = {name: _filled(section, added, name) for name, section in config.items()}
    return config


def upgrade_detector(manifest: Tree) -> Tree:
    """A detector's manifest. Its `format` still says which version fitted it."""
    return manifest | {"method": upgrade_config(manifest["method"], manifest["format"])}


def _filled(section: Any, added: dict[str, Tree], name: str = "") -> Any:
    if not isinstance(section, dict):
        return section
    old_values = added.get(name, {}) | added.get(str(section.get("class_path")), {})
    return old_values | {key: _filled(value, added) for key, value in section.items()}

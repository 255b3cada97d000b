"""Two public benchmarks: the WMH segmentation challenge and MVTec AD."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from uad_lightning.cohort.columns import is_scan_path
from uad_lightning.cohort.layouts.listing import File, Listing, walk
from uad_lightning.io.sidecars import stem

_WMH_CHANNELS = {"T1": "T1w", "FLAIR": "FLAIR"}
_WMH_VERSIONS = ("pre", "orig")
_WMH_SITES = ("Utrecht", "Singapore", "Amsterdam", "GE3T")
_WMH_SETS = ("training", "test")
_VAL_EVERY = 10


class Wmh:
    """`<set>/<site>/[<scanner>/]<id>/`, holding `wmh.nii.gz` and `{pre,orig}/{T1,FLAIR}.nii.gz`."""

    def fits(self, folder: Path) -> bool:
        places = (f"{'*/' * depth}{version}/FLAIR.nii*" for depth in range(1, 5) for version in _WMH_VERSIONS)
        return any(any(folder.glob(place)) for place in places)

    def fill(self, listing: Listing, suffixes: Sequence[str]) -> None:
        for path in walk(listing.folder):
            if stem(path) in _WMH_CHANNELS and path.parent.name in _WMH_VERSIONS:
                case, role, entities = path.parent.parent, _WMH_CHANNELS[stem(path)], {"desc": path.parent.name}
            elif stem(path) == "wmh" and "additional_annotations" not in path.parts:
                case, role, entities = path.parent, "lesion", {}
            else:
                listing.note("Left out, as only T1, FLAIR and the reference wmh mask are read:", path)
                continue
            facts = {"group": "patient"}
            for above in case.parents[:3]:
                if above.parent.name == "Amsterdam":
                    facts["scanner"] = above.name
                elif above.name in _WMH_SITES:
                    facts["site"] = above.name
                elif above.name in _WMH_SETS:
                    facts.setdefault("challenge_set", above.name)
            listing.files.append(File(path, case.name, None, role, entities, facts))
        if {file.entities.get("desc") for file in listing.files} >= set(_WMH_VERSIONS):
            listing.preferred["desc"] = "pre"
        listing.note(
            "The challenge ignores label 2. Use this table with --data.lesion_labels 1 --data.ignore_labels 2."
        )


class Mvtec:
    """`[<category>/]{train,test}/<good or defect>/*`, with masks in `ground_truth/<defect>/*_mask.*`.

    Some training pictures become `val`. A detector scores its own too well for them to set the colours of a map.
    """

    def fits(self, folder: Path) -> bool:
        return any(folder.glob("train/good/")) or any(folder.glob("*/train/good/"))

    def fill(self, listing: Listing, suffixes: Sequence[str]) -> None:
        categories, trained_on = set(), Counter[Path]()
        for path in walk(listing.folder, is_scan_path):
            parts = path.relative_to(listing.folder).parts
            if len(parts) not in (3, 4) or parts[-3] not in ("train", "test", "ground_truth"):
                listing.note("Left out, as it is not in a folder below train, test or ground_truth:", path)
                continue
            *category, part, kind, _ = parts
            split, role = ("test", "lesion") if part == "ground_truth" else (part, "image")
            name = "_".join([*category, split, kind, stem(path).removesuffix("_mask")])
            if (split, kind) == ("train", "good"):
                trained_on[path.parent] += 1
                split = "train" if trained_on[path.parent] % _VAL_EVERY else "val"
            facts = {"split": split, "group": "control" if kind == "good" else "patient", "defect": kind}
            if category:
                facts["category"] = category[0]
            listing.files.append(File(path, name, None, role, {}, facts))
            categories.update(category)
        listing.note(
            f"One training picture in {_VAL_EVERY} is in val, and none in calibration, so a run sets no threshold. "
            "`uad split TABLE --shares 6 1 3 --out NEW` holds enough out for one."
        )
        if len(categories) > 1:
            listing.note("The table mixes categories. For a model of one, index its folder:", *sorted(categories))

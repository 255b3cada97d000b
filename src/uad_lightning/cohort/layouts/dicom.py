"""A tree of DICOM files. Its folders tell people apart, and the headers tell studies and kinds of scan."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from uad_lightning.cohort.columns import group_of, is_mask_name
from uad_lightning.cohort.layouts.listing import File, Listing, walk
from uad_lightning.cohort.layouts.plain import Plain, describe_file, known_roles, split_suffix
from uad_lightning.core.channels import channel_contrast, channel_kind
from uad_lightning.core.tracers import plain_tracer
from uad_lightning.io.dicom import Series, holds_dicom, labelled, missing_slices, series_in
from uad_lightning.io.sidecars import stem

_ROLES = {"t1": "T1w", "flair": "FLAIR", "t2": "T2w"}


class Dicom:
    """Masks and participants tables beside the series are read as in any other folder."""

    def fits(self, folder: Path) -> bool:
        return all(is_mask_name(stem(path)) for path in walk(folder)) and holds_dicom(folder)

    def fill(self, listing: Listing, suffixes: Sequence[str]) -> None:
        Plain().fill(listing, suffixes)
        roles, unnamed = known_roles(suffixes), suffixes[0] if len(suffixes) == 1 else "image"
        paths = _paths(series_in(listing.folder))
        scans = [one for one in paths if one.is_scan and one.tag("Modality") in ("MR", "PT")]
        if others := Counter(one.tag("Modality") for one in paths.keys() - set(scans)):
            counts = (f"{count} of modality {modality or 'unknown'}" for modality, count in sorted(others.items()))
            listing.note("Left out, as only MRI and PET volumes are scans. These series are not:", *counts)
        files = {one: _file(listing.folder, paths[one], one, roles) for one in scans}
        named = {file.participant for file in files.values() if file.role}
        for person, own in _people(files).items():
            for series, file in _sessions(person, own, files):
                where = f"{person}, series {series.count('SeriesNumber')} ({series})"
                if missing := missing_slices(series):
                    listing.note("Left out, as slices are missing. Export the series again:", f"{where}: {missing}")
                elif not file.role and files[series].participant in named:
                    listing.note("Left out, as the kind of scan is not known. Name its folder T1w or the like:", where)
                else:
                    listing.files.append(replace(file, role=file.role or roles.get(unnamed.lower(), unnamed)))


def _paths(found: Sequence[Series]) -> dict[Series, Path]:
    """Each series' own folder, with its number where that holds others too."""
    below = defaultdict(list)
    for series in found:
        for folder in {folder for parent in _parents(series) for folder in (parent, *parent.parents)}:
            below[folder].append(series)
    folders = {series: Path(os.path.commonpath(list(_parents(series)))) for series in found}
    labels = {folder: {one: key for key, one in labelled(below[folder]).items()} for folder in set(folders.values())}
    return {one: Path(f"{own}#{labels[own][one]}") if len(below[own]) > 1 else own for one, own in folders.items()}


def _parents(series: Series) -> set[Path]:
    return {one.path.parent for one in series.slices}


def _file(root: Path, path: Path, series: Series, roles: Mapping[str, str]) -> File:
    """Its participant is the first folder that names neither a group nor a kind of scan. Its role may be empty."""
    parts = series.slices[0].path.parent.relative_to(root).parts
    folders = [split_suffix(part, roles) for part in parts if not group_of(part)]
    role = next((role for _, role in reversed(folders) if role), None) or _role(series, roles)
    words = re.sub(r"[^A-Za-z0-9]", "", series.description)
    entities = {"acq": words} if words else {}
    if series.tag("Modality") == "PT":
        role = role if channel_kind(role) == "pet" else roles["pet"]
        entities |= {"trc": plain_tracer(re.split(r" --|\^", series.tracer)[0])} if series.tracer else {}
        entities |= {"rec": "nac"} if series.uncorrected else {}
    elif series.tag("ContrastBolusAgent"):
        entities["ce"] = "contrast"
    if re.search(r"'(P|PHASE)'", series.tag("ImageType")):
        entities["part"] = "phase"
    name = next((name for name, _ in folders if name), "")
    facts = describe_file(root, series.slices[0].path, name, role, roles).facts
    return File(path, name, None, role, entities, facts)


def _role(series: Series, roles: Mapping[str, str]) -> str:
    """FLAIR counts before the `T2` that usually comes with it, but a `T1 FLAIR` is a T1."""
    text = series.description
    kinds = {channel_contrast(word) for word in text.split() if channel_kind(text) != "quantitative"}
    kinds |= {"flair"} if re.search(r"dark ?fluid|da ?fl\b", text, re.IGNORECASE) else set()
    kinds -= set() if re.search(r"t2(?!star)", text, re.IGNORECASE) else {"t2"}
    return next((roles[role.lower()] for kind, role in _ROLES.items() if kind in kinds), "")


def _people(files: Mapping[Series, File]) -> dict[str, list[Series]]:
    """A folder names a person if it holds one patient's whole studies, and its name tells nothing of the patient.

    Anonymisers may give everyone the same tags, so those alone do not make two folders one person.
    """
    studies = defaultdict(list)
    for series in files:
        studies[series.patient, series.tag("StudyInstanceUID")].append(series)
    people = defaultdict(list)
    for (patient, _), study in studies.items():
        numbers = {(files[one].participant, one.count("SeriesNumber")) for one in study}
        scattered = len({name for name, _ in numbers}) > 1 and len({n for _, n in numbers}) == len(numbers)
        for series in study:
            people["" if scattered else files[series].participant, patient].append(series)
    counts = Counter(name for name, _ in people)
    named: dict[str, list[Series]] = defaultdict(list)
    for (name, _), own in people.items():
        usable = name and counts[name] == 1 and not any(series.identifies(name) for series in own)
        named[name if usable else min(own, key=_date).pseudonym("StudyInstanceUID")] += own
    return named


def _sessions(person: str, own: Sequence[Series], files: Mapping[Series, File]) -> Iterator[tuple[Series, File]]:
    """Several studies are numbered by date, and so are the repeats of a scan within one."""
    ordered = sorted(own, key=lambda series: (_date(series), series.count("SeriesNumber")))
    studies = list(dict.fromkeys(series.tag("StudyInstanceUID") for series in ordered))
    runs: Counter[object] = Counter()
    for series in ordered:
        file, study = files[series], studies.index(series.tag("StudyInstanceUID")) + 1
        runs[kind := (study, file.role, *file.entities.items())] += 1
        entities = {**file.entities, "run": str(runs[kind])}
        yield (
            series,
            replace(file, participant=person, session=f"ses-{study}" if studies[1:] else None, entities=entities),
        )


def _date(series: Series) -> tuple[str, ...]:
    return tuple(map(series.tag, ("StudyDate", "StudyTime", "StudyInstanceUID")))

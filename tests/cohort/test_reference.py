import json
import shutil
from dataclasses import replace

import numpy as np
import phantoms
import pytest
from scipy import ndimage

from uad_lightning.cohort.checks import check_scans, own_reference, scan_faults
from uad_lightning.cohort.reference import Reference
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.table import read_table
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.images import read_volume, write_volume
from uad_lightning.simulation import CohortSimulator

READER = ScanReader()


class Study:
    """Simulated T1 and FLAIR controls that share one mask, their reference, and a patient to tamper with."""

    def __init__(self, folder, voxel_size, controls):
        self.folder, simulator = folder, CohortSimulator(["t1", "flair"], voxel_size)
        self.grid, self.mask, self.mask_file = simulator.grid, simulator.brain_mask, folder / "mask.nii"
        write_volume(self.mask_file, self.mask, self.grid)
        self.controls = [
            self.write(f"secret{i}", simulator.subject(i, False).images, brain_mask=self.mask_file, group="control")
            for i in range(controls)
        ]
        self.reference = Reference.build(self.controls, READER, folder / "reference")
        self.patient = simulator.subject(1, True).images

    def write(self, name, images, grid=None, **fields):
        paths = {channel: self.folder / f"{name}_{channel}.nii" for channel in images}
        for channel, image in images.items():
            write_volume(paths[channel], image, grid or self.grid)
        return ScanRecord(name, paths, **fields)

    def changed(self, change, **fields):
        return self.write("new", {channel: change(image) for channel, image in self.patient.items()}, **fields)

    def faults(self, record, reference=None):
        reference = reference or self.reference
        record = reference.adopt(record)
        return reference.faults(record, READER.scan(record), "Mend it.")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("study"), 4, 6)


def distance(image, centre):
    """In voxels."""
    return np.linalg.norm(np.indices(image.shape).T - centre, axis=-1).T


def stroke(image, level):
    return np.where((distance(image, (24, 28, 33)) < 11) & (image > 0), level * np.median(image[image > 0]), image)


def mass(image):
    """A ball 48 mm across, which pushes its surroundings aside by up to 16 mm."""
    centre = np.array([27, 30, 30])
    radius, points = distance(image, centre) + 1e-6, np.indices(image.shape)
    push = np.minimum(radius, 4 * np.exp(-np.square(np.maximum(radius - 6, 0) / 7)))
    moved = ndimage.map_coordinates(image, points - (points.T - centre).T / radius * push, order=1)
    return np.where(radius < 6, image.mean(), moved) * (image > 0)


def spin_echo(image):
    """Grey and white matter a fifth as far apart, in noisy slices of 8 mm, from coils that light the brain's rim."""
    level, brain = np.median(image[image > 0]), image > 0
    flat = np.where(image > 0.8 * level, level + (image - level) / 5, image * 1.2) + 0.02 * level * noise(image)
    coils = 1 + 0.5 * np.exp(-ndimage.distance_transform_edt(brain) / 4)
    return ndimage.uniform_filter1d(flat * coils, 2, axis=0) * brain


def with_skull(image):
    brain = image > 0
    scalp = ndimage.binary_dilation(brain, iterations=5) & ~ndimage.binary_dilation(brain)
    return image + scalp * np.median(image[brain])


def scaled(image, factor):
    return ndimage.affine_transform(image, np.eye(3) / factor, np.array(image.shape) / 2 * (1 - 1 / factor), order=1)


def noise(image):
    return np.random.default_rng(0).normal(size=image.shape) * (image > 0)


ACCEPTED = {
    "unchanged": lambda image: image,
    "dark stroke": lambda image: stroke(image, 0.1),
    "bright stroke": lambda image: stroke(image, 2.5),
    "mass": mass,
    "weak contrast": spin_echo,
    "weak contrast and a mass": lambda image: spin_echo(mass(image)),
    "bias field": lambda image: image * np.exp(np.linspace(-0.6, 0.6, image.shape[2])),
    "gamma": lambda image: image**2,
    "noise": lambda image: image * (1 + 0.05 * noise(image)),
    "blur": lambda image: ndimage.gaussian_filter(image, 0.7),
}
REFUSED = {
    "shift": (lambda image: ndimage.shift(image, (0, 2.5, 0), order=1), "shifted by 10 mm"),
    "oblique shift": (lambda image: ndimage.shift(image, (1.8, 0, -1.8), order=1), "not registered"),
    "turn": (lambda image: ndimage.rotate(image, 15, (1, 2), reshape=False, order=1), "rotated by 15°"),
    "front to back": (lambda image: image[:, ::-1], "not registered"),
    "upside down": (lambda image: image[::-1], "not registered"),
    "small": (lambda image: scaled(image, 0.85), "scaled by 0.87"),
    "skull": (with_skull, "skull was left on"),
    "inverted": (lambda image: (image.max() - image) * (image > 0), "another modality"),
    "noise": (lambda image: np.abs(noise(image)), "shows no brain"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_disease_and_scanners_are_accepted(study, name):
    assert study.faults(study.changed(ACCEPTED[name])) == []


@pytest.mark.parametrize("name", REFUSED)
def test_an_unlike_scan_gets_the_reason_and_the_remedy(study, name):
    change, reason = REFUSED[name]
    fault = study.faults(study.changed(change))[0]
    for part in ("new_T1w.nii", reason, "Mend it."):
        assert part in fault


@pytest.mark.parametrize(("voxel_size", "controls"), [(4, 2), (8, 3)])
def test_a_few_coarse_controls_tell_swapped_channels(tmp_path, voxel_size, controls):
    study = Study(tmp_path, voxel_size, controls)
    assert study.faults(study.write("new", study.patient)) == []
    swapped = study.write("new", {"T1w": study.patient["FLAIR"], "FLAIR": study.patient["T1w"]})
    assert "order of the channels" in study.faults(swapped)[0]


@pytest.fixture(scope="module")
def t1_reference(study):
    controls = [replace(each, channels={"T1w": each.channels["T1w"]}) for each in study.controls]
    return Reference.build(controls, READER, study.folder / "t1-reference")


@pytest.mark.parametrize("change", [ACCEPTED["unchanged"], mass, ACCEPTED["bias field"], ACCEPTED["blur"]])
def test_a_flair_given_as_t1_is_refused(study, t1_reference, change):
    (fault,) = study.faults(study.write("new", {"T1w": change(study.patient["FLAIR"])}), t1_reference)
    assert "another modality than T1w" in fault


def test_the_norms_of_format_1_tell_modalities_apart(study, t1_reference, tmp_path):
    folder = shutil.copytree(t1_reference.folder, tmp_path / "old")
    stored = json.loads((folder / "reference.json").read_text())
    del stored["norms"]["anatomy"], stored["norms"]["contrast"]
    stored["norms"]["likeness"] = [[0.87, 0.85]]
    (folder / "reference.json").write_text(json.dumps(stored))
    old = Reference.load(folder)
    assert study.faults(study.write("new", {"T1w": spin_echo(mass(study.patient["T1w"]))}), old) == []
    assert "another modality" in study.faults(study.write("new", {"T1w": study.patient["FLAIR"]}), old)[0]


def test_a_flair_with_no_tissue_contrast_passes_beside_its_t1(study):
    flair = study.patient["FLAIR"]
    level = np.percentile(flair[flair > 0], 30)
    flat = np.where(flair > level, level * np.random.default_rng(0).normal(1, 0.02, flair.shape), flair)
    assert not study.faults(study.write("new", {"T1w": study.patient["T1w"], "FLAIR": flat.astype("f4")}))


def test_a_t2_given_as_the_flair_is_refused(study):
    t1 = study.patient["T1w"]
    levels = np.median(t1[t1 > 0]) * np.array([0.3, 0.8, 1.2])
    t2 = np.interp(t1, levels, [2.2, 1.25, 0.85]) * ndimage.uniform_filter(study.mask * 1.0, 3) ** 3 * study.mask
    (fault,) = study.faults(study.write("new", {"T1w": t1, "FLAIR": t2}))
    assert all(part in fault for part in ("new_FLAIR.nii", "as in a T2"))


def test_a_flair_with_a_bright_tumour_over_its_ventricles_passes(study):
    tumour = distance(study.mask, ndimage.center_of_mass(study.mask)) < 8
    images = {
        name: np.where(tumour, level * np.median(study.patient[name][study.mask]), study.patient[name])
        for name, level in [("T1w", 0.6), ("FLAIR", 2)]
    }
    assert study.faults(study.write("new", images)) == []


def test_whose_mask_may_hide_a_skull(study, tmp_path):
    assert "skull" in study.faults(study.changed(with_skull, brain_mask=study.mask_file))[0]
    write_volume(tmp_path / "own.nii", ndimage.binary_opening(study.mask, iterations=2), study.grid)
    assert study.faults(study.changed(with_skull, brain_mask=tmp_path / "own.nii")) == []

    heads = [
        study.write(f"head{i}", {c: with_skull(read_volume(p).data) for c, p in each.channels.items()})
        for i, each in enumerate(study.controls[:3])
    ]
    masked = Reference.build([replace(head, brain_mask=study.mask_file) for head in heads], READER, tmp_path / "r")
    assert study.faults(study.changed(with_skull), masked) == []

    bare = Reference.build([replace(each, brain_mask=None) for each in study.controls], READER, tmp_path / "r")
    assert bare.shared_mask is None
    assert "times the size of theirs, so the skull" in study.faults(study.changed(with_skull), bare)[0]


def test_the_folder_holds_the_mean_names_nobody_and_can_move(study, tmp_path):
    folder = shutil.copytree(study.folder / "reference", tmp_path / "moved")
    loaded = Reference.load(folder)
    images = [read_volume(each.channels["FLAIR"]).data for each in study.controls]
    expected = np.mean([image / np.median(image[study.mask]) / 2 for image in images], axis=0)
    np.testing.assert_allclose(loaded.mean("FLAIR").data, expected, atol=1e-5)
    np.testing.assert_array_equal(loaded.mask, study.mask)
    assert loaded.grid.matches(study.grid)
    assert loaded.norms == study.reference.norms
    assert not any(b"secret" in path.read_bytes() + path.name.encode() for path in folder.iterdir())

    row = study.changed(lambda image: image + 1, brain_mask=study.mask_file)
    adopted = loaded.adopt(replace(row, brain_mask=None))
    assert loaded.adopt(row) == row
    assert adopted.brain_mask.parent == folder
    np.testing.assert_array_equal(READER.scan(adopted).image, READER.scan(row).image)

    (folder / "reference.json").write_text("[]")
    with pytest.raises(UserError, match="missing or damaged"):
        Reference.load(folder)


def test_unlike_scans_and_other_grids_are_found_together(study):
    flipped = study.write("flipped", {channel: image[::-1] for channel, image in study.patient.items()})
    native = Grid(study.grid.shape, study.grid.affine * [[1], [1], [1.2], [1]])
    records = [study.reference.adopt(each) for each in (flipped, study.write("raw", study.patient, native))]
    unlike, (elsewhere,) = scan_faults(records, READER, study.grid, study.reference)
    assert unlike
    assert all("flipped_" in line for line in unlike)
    assert "raw_T1w.nii is not on the grid of the run" in elsewhere
    assert "--register" in elsewhere


def unlike_faults(records):
    try:
        check_scans("scans", records, READER, reference=own_reference(records, READER))
    except UserError as error:
        return [line for line in str(error).splitlines() if "is unlike the controls" in line]
    return []


@pytest.mark.parametrize("group", ["control", None])
def test_a_cohort_is_checked_against_itself(study, group):
    odd = study.changed(lambda image: np.roll(image, 3, 2), brain_mask=study.mask_file)
    elsewhere = study.write("raw", study.patient, Grid(study.grid.shape, study.grid.affine * [[2], [1], [1], [1]]))
    absent = ScanRecord("absent", {"T1w": study.folder / "absent.nii"})
    records = [replace(each, group=group) for each in (absent, elsewhere, odd, *study.controls)]
    assert [fault.split()[1] for fault in unlike_faults(records)] == [str(p) for p in odd.channels.values()]
    assert unlike_faults([absent]) == unlike_faults([]) == unlike_faults([odd]) == []


def test_phantoms_pass(tmp_path):
    assert unlike_faults(read_table(phantoms.write_cohort(tmp_path, splits=["train"] * 2))) == []


@pytest.mark.parametrize("controls", [1, 2, 5])
@pytest.mark.parametrize("slope", [0, 4])
def test_images_without_anatomy_are_never_refused(tmp_path, controls, slope):
    rng, grid = np.random.default_rng(controls), Grid((24, 24, 24), np.diag([4.0, 4, 4, 1]))
    radius = distance(np.empty(grid.shape), (11.5, 11.5, 11.5))
    records = [ScanRecord(str(i), {"image": tmp_path / f"{i}.nii"}) for i in range(controls + 4)]
    for record in records:
        write_volume(record.channels["image"], rng.normal(100 + slope * radius, 4) * (radius < 11), grid)
    reference = Reference.build(records[:controls], READER, tmp_path / "reference")
    check_scans("scans", records, READER, reference=reference)

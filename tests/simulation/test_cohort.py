from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine
from nilearn.datasets import load_mni152_template, load_mni152_wm_template
from scipy import ndimage
from sklearn.metrics import average_precision_score

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import WORKING_AXES
from uad_lightning.simulation import CohortSimulator


@pytest.fixture(scope="module")
def simulator():
    return CohortSimulator(["t1", "flair"], voxel_size=4, seed=3)


@pytest.fixture(scope="module")
def controls(simulator):
    return [simulator.subject(index, patient=False) for index in range(30)]


@pytest.fixture(scope="module")
def patients(simulator):
    return [simulator.subject(index, patient=True) for index in range(12)]


def stack(subjects, channel):
    return np.stack([subject.images[channel] for subject in subjects])


def stack_lesions(patients):
    return np.stack([patient.lesion for patient in patients])


def positions(grid):
    """RAS+ millimetres `[z, y, x, 3]`."""
    return apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))


def sample(image, points):
    indices = apply_affine(np.linalg.inv(image.affine), points)
    return ndimage.map_coordinates(image.get_fdata(), np.moveaxis(indices, -1, 0), order=1)


@pytest.mark.parametrize(("voxel_size", "count"), [(1, 1), (2.7, 3), (8, 60)])
def test_patients_have_lesions_inside_the_mask_at_any_voxel_size(voxel_size, count):
    simulator = CohortSimulator(["flair"], voxel_size)
    grid, mask = simulator.grid, simulator.brain_mask
    assert (nib.aff2axcodes(grid.affine), grid.space, mask.shape, mask.dtype) == (WORKING_AXES, 4, grid.shape, bool)
    np.testing.assert_allclose(grid.voxel_size, voxel_size)
    assert mask.sum() * voxel_size**3 == pytest.approx(1.88e6, rel=0.02)
    for index in range(count):
        subject = simulator.subject(index, patient=True)
        image = subject.images["FLAIR"]
        assert (image.dtype, subject.lesion.dtype) == (np.float32, bool)
        assert np.isfinite(image).all() and (image[mask] > 0).all() and not image[~mask].any()
        assert subject.lesion.any() and not subject.lesion[~mask].any()


def test_the_affine_puts_the_brain_where_the_mni_template_is(simulator, controls):
    template, points = load_mni152_template(), positions(simulator.grid)[simulator.brain_mask]
    average = stack(controls, "T1w").mean(axis=0)[simulator.brain_mask]
    shifts = [np.zeros(3), *(2 * np.eye(3)), *(-2 * np.eye(3))]
    matches = [np.corrcoef(average, sample(template, points + shift))[0, 1] for shift in shifts]
    assert matches[0] == max(matches) > 0.85


def test_a_subject_depends_on_seed_index_and_group_alone(simulator, controls, patients):
    with ThreadPoolExecutor(4) as pool:
        again = list(pool.map(lambda index: asdict(simulator.subject(index, True)), [3, 2, 1, 0]))
    np.testing.assert_equal(again[::-1], [asdict(patient) for patient in patients[:4]])

    flair_only = CohortSimulator(["flair", "flair"], voxel_size=4, seed=3)
    assert (simulator.channels, flair_only.channels) == (("T1w", "FLAIR"), ("FLAIR",))
    expected = asdict(patients[1]) | {"images": {"FLAIR": patients[1].images["FLAIR"]}}
    np.testing.assert_equal(asdict(flair_only.subject(1, True)), expected)

    reseeded = CohortSimulator(["t1"], voxel_size=4, seed=4).subject(0, False)
    for other in (reseeded, controls[1], patients[0]):
        assert (other.images["T1w"] != controls[0].images["T1w"])[simulator.brain_mask].mean() > 0.99


def test_controls_vary_and_have_no_lesions(controls):
    assert all(control.lesion is None and 20 <= control.age <= 80 for control in controls)
    assert {control.sex for control in controls} == {"F", "M"}
    assert [control.site for control in controls] == ["site-a", "site-b"] * 15


def test_ventricles_and_sulci_widen_with_age(simulator, controls):
    central = np.linalg.norm((positions(simulator.grid) - (0, -12, 18)) / (36, 45, 16), axis=-1) < 1
    images = stack(controls, "T1w")
    relative = images / np.median(images[:, simulator.brain_mask], axis=1)[:, None, None, None]
    for region in (central, simulator.brain_mask & ~central):
        fluid = (relative[:, region] < 0.55).mean(axis=1)
        assert np.corrcoef([control.age for control in controls], fluid)[0, 1] > 0.6


def test_tissues_are_ordered_as_in_real_scans(simulator, controls):
    distances = [
        np.linalg.norm(positions(simulator.grid) - place, axis=-1)
        for place in [(-6, 8, 12), (24, -4, -20), (28, -14, 34)]  # lateral ventricle, amygdala, centrum semiovale
    ]
    fluid, grey, white = (np.unravel_index(distance.argmin(), distance.shape) for distance in distances)
    t1, flair = stack(controls, "T1w").mean(axis=0), stack(controls, "FLAIR").mean(axis=0)
    assert t1[fluid] < t1[grey] < t1[white]
    assert flair[fluid] < flair[white] < flair[grey]


def test_lesions_are_bright_on_flair_and_of_both_signs_on_t1(controls, patients):
    lesions = stack_lesions(patients)
    t1, flair = (
        (stack(patients, channel) - stack(controls, channel).mean(axis=0))[lesions] for channel in ("T1w", "FLAIR")
    )
    assert (flair > 20).mean() > 0.95
    assert (t1 > 20).mean() > 0.2 and (t1 < -20).mean() > 0.2


def test_lesions_are_several_varied_and_mostly_in_white_matter(simulator, patients):
    sizes = [np.bincount(ndimage.label(p.lesion, np.ones((3, 3, 3)))[0].ravel())[1:] for p in patients]
    assert min(map(len, sizes)) >= 3
    assert max(map(max, sizes)) > 10 * min(map(min, sizes))
    points = np.concatenate([positions(simulator.grid)[patient.lesion] for patient in patients])
    assert (sample(load_mni152_wm_template(), points) > 0.5).mean() > 0.55
    assert 0.25 < (points[:, 0] > 0).mean() < 0.75


@pytest.mark.parametrize("channel", ["T1w", "FLAIR"])
def test_finding_lesions_takes_a_look_at_the_patient(simulator, controls, patients, channel):
    mask = simulator.brain_mask
    healthy, scans = (stack(group, channel)[:, mask] for group in (controls, patients))
    healthy, scans = (values / np.median(values, axis=1, keepdims=True) for values in (healthy, scans))
    lesions, deviation = stack_lesions(patients)[:, mask], healthy.std(axis=0)
    blind = np.mean([average_precision_score(lesion, -deviation) for lesion in lesions])
    z_scores = np.mean(list(map(average_precision_score, lesions, np.abs(scans - healthy.mean(axis=0)) / deviation)))
    assert blind < 0.05 and z_scores > 0.4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"voxel_size": size}, "from 1 to 8 mm") for size in (0, -2, 0.99, 8.01, np.nan, np.inf)),
        *(({"modalities": modalities}, "t1, flair") for modalities in ([], ["t1", "t2"])),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        CohortSimulator(**{"modalities": ["t1"], **settings})

import numpy as np
import pytest
import torch
from sklearn import svm

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.detectors import (
    Binned,
    Blind,
    ConcentricSVDD,
    Ensemble,
    Estimator,
    MeanImage,
    MultipleScaleMixture,
    OneClassSVM,
    PerScan,
    PerVoxel,
    Pooled,
    ReconstructionError,
    ResidualZScore,
    ScanView,
)

SHAPE = (4, 5, 3)
GRID = Grid(SHAPE, np.eye(4))
RNG = np.random.default_rng(0)
BRAIN = RNG.random(SHAPE) < 0.7
CONTROLS = Cohort((RNG.normal(size=(3, *SHAPE)) * 5 + RNG.normal(size=(12, 3, *SHAPE))).astype("f4"), BRAIN * 12, GRID)
IMAGE = (CONTROLS.images[0] + RNG.normal(size=(3, *SHAPE))).astype("f4")


class Identity:
    """A voxel's channels are its latent, and half of them its reconstruction."""

    latent_size = 3

    def encode(self, image, region):
        return torch.from_numpy(image[:, *region.box][:, region.mask].T.copy())

    def reconstruct(self, image, region):
        return self.encode(image, region) / 2


def scores(detector, mask=BRAIN, controls=CONTROLS):
    shards = [fit() for fit in detector.shards(Identity(), controls, seed=0)]
    return detector.score(ScanView(Scan("s", IMAGE, mask, GRID, GRID), Identity(), seed=0), shards)


def margin(points, queries, nu):
    return -svm.OneClassSVM(nu=nu, tol=1e-9).fit(points).decision_function(queries) / (nu * len(points))


@pytest.mark.parametrize("latent_bytes", [1, 2**30])
def test_per_voxel_is_one_scikit_learn_svm_at_each_voxel_however_it_is_sharded(latent_bytes, monkeypatch):
    monkeypatch.setattr("uad_lightning.detectors.scopes.LATENT_BYTES_PER_SHARD", latent_bytes)
    mask = np.roll(BRAIN, 1)
    expected = [
        margin(CONTROLS.images[:, :, *voxel], IMAGE[None, :, *voxel], 0.2)[0] if BRAIN[*voxel] else -np.inf
        for voxel in np.argwhere(mask)
    ]
    np.testing.assert_allclose(scores(PerVoxel(OneClassSVM(0.2, "margin", False)), mask), expected, atol=2e-5)


def test_a_slice_whose_latents_are_too_many_is_fitted_in_rows_with_the_same_scores(monkeypatch):
    detector, fit, sizes = PerVoxel(OneClassSVM(0.2)), OneClassSVM.fit, []
    whole = scores(detector)
    monkeypatch.setattr("uad_lightning.detectors.scopes.LATENT_BYTES_PER_SHARD", 1)
    monkeypatch.setattr("uad_lightning.detectors.scopes.LATENT_BYTES_PER_CHUNK", 1)
    monkeypatch.setattr(OneClassSVM, "fit", lambda self, points: sizes.append(len(points)) or fit(self, points))
    np.testing.assert_array_equal(scores(detector), whole)
    assert sizes == [count for count in BRAIN.sum(axis=2).ravel() if count]


def test_standardising_uses_each_voxels_own_controls():
    expected = []
    for voxel in np.argwhere(BRAIN):
        points = CONTROLS.images[:, :, *voxel]
        mean, deviation = points.mean(0), points.std(0)
        expected.append(margin((points - mean) / deviation, (IMAGE[None, :, *voxel] - mean) / deviation, 0.2)[0])
    np.testing.assert_allclose(scores(PerVoxel(OneClassSVM(0.2, "margin", True))), expected, atol=2e-5)


def test_per_scan_is_an_svm_on_the_scans_own_latents():
    latents = IMAGE[:, BRAIN].T
    found = scores(PerScan(OneClassSVM(0.2, "margin", False)))
    np.testing.assert_allclose(found, margin(latents, latents, 0.2), atol=2e-5)


def test_pooled_is_an_svm_on_the_controls_latents():
    alike = Cohort(CONTROLS.images[[1, 1, 1]], BRAIN * 3, GRID)
    found = scores(Pooled(OneClassSVM(0.2, "margin", False)), controls=alike)
    np.testing.assert_allclose(found, margin(alike.images[0][:, BRAIN].T, IMAGE[:, BRAIN].T, 0.2), atol=2e-5)


def test_the_log_output_has_the_margins_boundary_and_ranks_far_outliers():
    points, queries = torch.randn(1, 40, 2), torch.tensor([[[0.0, 0], [1, 1], [30, 0], [60, 0]]])
    log, flat = (one.score(one.fit(points), queries)[0] for one in (OneClassSVM(0.3), OneClassSVM(0.3, "margin")))
    assert torch.equal(log.sign(), flat.sign())
    assert flat[2] == flat[3]
    assert log[2] < log[3]


class Recorder(Estimator):
    """Keeps what it is given. Its score is the number of fits so far."""

    calibrated, max_samples = True, 10**9

    def __init__(self):
        self.seen = []

    def fit(self, points):
        self.seen.append(points[0].numpy())
        return {}

    def fit_stream(self, chunks):
        self.seen += [chunk.numpy() for chunk in chunks]
        return {}

    def score(self, fitted, queries):
        return torch.full(queries.shape[:2], float(len(self.seen)))


def test_an_ensemble_is_the_mean_over_draws_of_which_the_first_is_the_per_scan_one():
    single, members = Recorder(), Recorder()
    scores(PerScan(single, 10))
    np.testing.assert_array_equal(scores(Ensemble(members, 10)), np.mean([1, 2, 3, 4, 5]))
    np.testing.assert_array_equal(members.seen[0], single.seen[0])
    assert len({draw.tobytes() for draw in members.seen}) == 5


@pytest.mark.parametrize("samples", [30, 250, 10**6])
def test_a_pooled_draw_comes_in_bounded_chunks_with_equal_shares_and_no_repeats(samples, monkeypatch):
    monkeypatch.setattr("uad_lightning.detectors.scopes.LATENT_BYTES_PER_CHUNK", 100 * 3 * 4)
    recorder = Recorder()
    scores(Pooled(recorder, samples))
    owners = {value: control for control, image in enumerate(CONTROLS.images) for value in image[0, BRAIN]}
    drawn = np.concatenate(recorder.seen)[:, 0]
    assert len(drawn) == len(set(drawn)) == min(samples, 12 * BRAIN.sum())
    for chunk in recorder.seen:
        counts = np.bincount([owners[value] for value in chunk[:, 0]], minlength=12)
        assert np.ptp(counts) <= 1
        assert len(chunk) <= 100 + 12


@pytest.mark.parametrize(
    "detector",
    [
        *(
            scope(estimator)
            for scope in (PerVoxel, PerScan, Pooled, Ensemble)
            for estimator in (ConcentricSVDD(4), Binned(OneClassSVM(0.3), folds=3))
        ),
        PerScan(MultipleScaleMixture(1)),
        Pooled(MultipleScaleMixture(2, "weight")),
        Pooled(Binned(MultipleScaleMixture(2), boundary="median")),
    ],
    ids=lambda detector: f"{type(detector).__name__}-{type(detector.estimator).__name__}",
)
def test_each_estimator_finds_an_outlier_in_each_of_its_scopes(detector):
    image = IMAGE.copy()
    image[:, *np.argwhere(BRAIN)[7]] += [50, -70, 90]
    shards = [fit() for fit in detector.shards(Identity(), CONTROLS, seed=0)]
    found = detector.score(ScanView(Scan("s", image, BRAIN, GRID, GRID), Identity(), seed=0), shards)
    assert found.dtype == np.float32
    assert 7 in np.argsort(found)[-3:]  # per voxel, each sigmoid has a ceiling of its own
    assert detector.calibrated == (found.min() >= 0 and found.max() <= 1)


@pytest.mark.parametrize("output", ["likelihood", "weight"])
def test_the_mixture_fits_each_problem_by_itself(output):
    points, mixture = (
        torch.randn(2, 100, 2, generator=torch.Generator().manual_seed(0)),
        MultipleScaleMixture(2, output),
    )
    points[1] = 5 * points[1] + 9
    together, alone = (mixture.score(mixture.fit(own), own) for own in (points, points[1:]))
    torch.testing.assert_close(together[1], alone[0])


def test_the_mixture_sees_outliers_beside_the_leading_components_of_wide_latents():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(1000, 3)) @ rng.normal(size=(3, 200)) + 0.1 * rng.normal(size=(1000, 200))
    points[-10:] += 0.1 * rng.normal(size=(10, 200))
    points, mixture = torch.tensor(points[None], dtype=torch.float32), MultipleScaleMixture(2, max_dimensions=4)
    found = mixture.score(mixture.fit(points[:, :800]), points[:, 800:])[0]
    assert found[-10:].min() > found[:-10].quantile(0.98)


def test_a_scope_takes_the_controls_that_it_needs_from_its_estimator():
    estimators = OneClassSVM(), ConcentricSVDD(12), Binned(ConcentricSVDD(9), boundary="median", folds=5)
    assert [PerVoxel(estimator).min_controls for estimator in estimators] == [2, 26, 25]
    assert Pooled(ConcentricSVDD(12)).min_controls == 1


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Ensemble(OneClassSVM()), "OneClassSVM are not probabilities"),
        (lambda: Ensemble(ConcentricSVDD(output="distance")), "ConcentricSVDD are not probabilities"),
        (lambda: PerVoxel(MultipleScaleMixture()), "Use it in .*Pooled"),
        (lambda: PerVoxel(Binned(MultipleScaleMixture(), boundary="median")), "Use it in .*Pooled"),
        (lambda: PerScan(ConcentricSVDD(9), 19), "takes from 20 to 10,000.*lower estimator.levels"),
        (lambda: Pooled(OneClassSVM(), 10_001), "takes from 2 to 10,000"),
        (lambda: scores(PerScan(ConcentricSVDD(30))), r"s: its brain has \d+ voxels.*at least 62"),
        (lambda: scores(Pooled(MultipleScaleMixture(40))), r"brains have \d+ voxels.*at least 800"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(UserError, match=message):
        attempt()


def test_reconstruction_error_sums_over_channels():
    np.testing.assert_allclose(scores(ReconstructionError()), ((IMAGE / 2) ** 2).sum(0)[BRAIN], rtol=1e-6)


def test_blind_is_minus_the_controls_deviation():
    np.testing.assert_allclose(scores(Blind()), -CONTROLS.images.std(0).mean(0)[BRAIN], rtol=1e-6)


def test_signed_residuals_point_the_way_that_they_say():
    np.testing.assert_allclose(scores(ReconstructionError("brighter")), (IMAGE / 2).sum(0)[BRAIN], atol=1e-6)
    np.testing.assert_allclose(scores(ReconstructionError("darker")), -(IMAGE / 2).sum(0)[BRAIN], atol=1e-6)


def test_the_z_score_uses_each_voxels_residuals_in_the_controls():
    residuals = CONTROLS.images / 2
    expected = abs((IMAGE / 2 - residuals.mean(0)) / residuals.std(0, ddof=1)).sum(0)[BRAIN]
    np.testing.assert_allclose(scores(ResidualZScore(variance_smoothing_mm=0)), expected, rtol=1e-4)
    pooled = np.sqrt(residuals.var(0, ddof=1)[:, BRAIN].mean(1, keepdims=True))
    expected = abs((IMAGE / 2 - residuals.mean(0))[:, BRAIN] / pooled).sum(0)
    np.testing.assert_allclose(scores(ResidualZScore(variance_smoothing_mm=50)), expected, rtol=1e-3)


def test_the_mean_image_is_the_controls_mean():
    np.testing.assert_allclose(scores(MeanImage()), abs(IMAGE - CONTROLS.images.mean(0)).sum(0)[BRAIN], atol=1e-5)


@pytest.mark.parametrize("detector", [ReconstructionError(), ResidualZScore(), MeanImage()])
def test_brain_that_no_control_has_is_not_scored(detector):
    np.testing.assert_array_equal(np.isfinite(scores(detector, np.ones(SHAPE, bool))), BRAIN.ravel())

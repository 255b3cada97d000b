"""Fitting and scoring, against scikit-learn, plain formulas and the optimality conditions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from sklearn.svm import OneClassSVM

from uad_lightning.core.errors import UserError
from uad_lightning.solvers import OneClassSVMs, fit_ocsvm, smo


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def same(first, second):
    return all(np.array_equal(array, second.to_arrays()[name]) for name, array in first.to_arrays().items())


PROBLEMS = {
    "per voxel": (normal(8, 60, 16), 0.03),
    "per scan": (normal(1, 500, 16), 0.03),
    "odd sizes": (normal(4, 37, 5) * torch.tensor([9, 3, 1, 0.3, 0.1]), 0.31),
    "nearly singular": (normal(4, 200, 1), 0.1),
    "large nu": (normal(4, 45, 3), 0.95),
    "nu n below one": (normal(4, 12, 4), 0.03),
    "two points": (normal(4, 2, 3), 0.3),
    "duplicates": (normal(4, 9, 3).repeat(1, 5, 1), 0.1),
    "zero variance": (torch.full((2, 20, 4), 0.1), 0.12),
    "offset per dimension": (normal(8, 60, 16) * 0.03 + normal(16, seed=1), 0.03),
    "common offset": (normal(4, 60, 16) + 1e4, 0.03),
    "one far outlier": (torch.cat([normal(4, 59, 6), normal(4, 1, 6) * 1e3], 1), 0.05),
    "tiny": (normal(2, 30, 4) * 1e-25, 0.11),
    "huge": (normal(2, 30, 4) * 1e25, 0.11),
    "no free support vector": (
        torch.tensor([-3, 3, -0.5, 0.1, 0.4, 0.2, 0, -0.1]).view(1, 8, 1) + torch.tensor([0, 20]),
        0.25,
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_decisions_agree_with_scikit_learn(name):
    points, nu = PROBLEMS[name]
    queries = torch.cat([points, points + normal(*points.shape, seed=2) * points.std(1, keepdim=True)], 1)
    if name == "zero variance":
        queries = queries + normal(*queries.shape)
    for own, asked, found in zip(points, queries, fit_ocsvm(points, nu).decision(queries), strict=True):
        origin = own[0, 0].double()  # scikit-learn expands the squared distance, which an offset spoils
        peer = OneClassSVM(nu=nu, tol=1e-9).fit(own - origin.view(1))
        assert found.numpy() == pytest.approx(
            peer.decision_function(asked - origin.view(1)) / (nu * len(own)), abs=5e-6
        )


def test_kernel_values_close_to_one_keep_relative_accuracy():
    """As γ‖x − y‖² → 0, the decision tends to γ(R² − ‖x − c‖²) for the smallest ball around the points."""
    spread = torch.cat([torch.tensor([[-1.0, 0], [1, 0]]), normal(30, 2).clamp(-2, 2) / 4])
    offset = torch.tensor([1e4, -1e4])
    points = (spread + offset)[None]
    svms = fit_ocsvm(points, nu=0.01)
    expected = svms.gamma[0] * (1 - (points - offset).square().sum(-1))
    torch.testing.assert_close(svms.decision(points), expected, rtol=0, atol=1e-5 * svms.gamma[0])


def test_nu_of_one_weights_all_points_alike():
    points = normal(1, 11, 3)
    sums = np.exp(-cdist(points[0], points[0], "sqeuclidean") / (3 * points.numpy().var())).mean(1)
    assert fit_ocsvm(points, 1).decision(points)[0].numpy() == pytest.approx(sums - sums.max(), abs=1e-6)


@pytest.mark.parametrize("nu", [0.03, 1])
def test_one_point(nu):
    svms = fit_ocsvm(torch.tensor([[[1.0, 3.0]]]), nu)  # variance 1, so γ = ½
    queries = torch.tensor([[[1.0, 3.0], [1.0, 5.0]]])
    assert svms.decision(queries)[0].tolist() == pytest.approx([0, np.exp(-2) - 1])
    assert svms.log_ratio(queries)[0].tolist() == pytest.approx([0, 2])


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=24), elements=st.floats(-50, 50, width=32)),
    st.floats(1e-3, 1),
)
def test_solutions_are_optimal(points, nu):
    svms = fit_ocsvm(torch.from_numpy(points)[None], nu)
    decisions = svms.decision(torch.from_numpy(points)[None])[0].numpy().astype(float)
    at_vectors = svms.decision(torch.tensor(svms.vectors)[None])[0].numpy()
    bound = 1 / (nu * len(points))
    assert svms.weights.sum() == pytest.approx(1, abs=1e-6)
    assert 0 < svms.weights.min() <= svms.weights.max() <= bound * (1 + 1e-6)
    assert at_vectors.max() < 2e-6
    assert (decisions < -2e-6).sum() <= nu * len(points) <= len(svms.weights)
    assert svms.weights @ at_vectors + bound * np.maximum(-decisions, 0).sum() < 4e-6 * (1 + 1 / nu)  # duality gap
    assert (at_vectors[svms.weights < bound * (1 - 1e-6)] > -2e-6).all()


def test_log_ratio_is_the_formula_at_any_distance():
    svms = fit_ocsvm(normal(1, 60, 16))
    queries = normal(1, 400, 16, seed=1) * torch.logspace(-1, 8, 400)[:, None]
    exponents = -svms.gamma * cdist(queries[0], svms.vectors, "sqeuclidean")
    expected = np.log(svms.rho) - logsumexp(exponents, b=svms.weights.astype(float), axis=1)
    assert svms.log_ratio(queries)[0].numpy() == pytest.approx(expected, rel=1e-6, abs=1e-9)
    assert torch.equal(svms.log_ratio(queries) > 0, svms.decision(queries) < 0)
    assert svms.log_ratio(torch.full((1, 1, 16), 3e38)).isfinite().all()


@pytest.mark.parametrize("method", ["decision", "log_ratio"])
@pytest.mark.parametrize(("problems", "m"), [(9000, 1), (2, 40_000)])
def test_scores_depend_on_neither_batch_nor_threads(method, problems, m):
    points, queries = normal(problems, 21, 3), normal(problems, m, 3, seed=1)
    before, scores = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            scores.append(getattr(fit_ocsvm(points, 0.2), method)(queries))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*scores)
    for p, q in [(0, 0), (problems // 2, m // 2), (problems - 1, m - 1)]:
        alone = getattr(fit_ocsvm(points[p, None], 0.2), method)(queries[p, q].view(1, 1, 3))
        assert alone.item() == scores[0][p, q].item()


def test_any_layout_precision_or_gradient_flag_is_accepted():
    points = normal(3, 20, 4)
    svms = fit_ocsvm(points)
    for form in (
        points.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        points.double(),
        points.clone().requires_grad_(),
    ):
        assert same(fit_ocsvm(form), svms)
        assert torch.equal(svms.decision(form), svms.decision(points))


@pytest.mark.cuda
def test_scores_come_back_on_the_queries_device():
    points = normal(3, 20, 4)
    torch.testing.assert_close(
        fit_ocsvm(points.cuda()).decision(points.cuda()), fit_ocsvm(points).decision(points).cuda()
    )


def test_empty_batches():
    assert fit_ocsvm(normal(0, 5, 2)).decision(normal(0, 3, 2)).shape == (0, 3)
    assert fit_ocsvm(normal(2, 5, 2)).log_ratio(normal(2, 0, 2)).shape == (2, 0)


def test_a_full_row_cache_changes_nothing(monkeypatch):
    points = normal(3, 50, 4)
    expected = fit_ocsvm(points, 0.3)
    monkeypatch.setattr(smo, "ROW_CACHE_BYTES", 1)
    assert same(fit_ocsvm(points, 0.3), expected)


def test_memory_mapped_arrays_are_used_in_place(tmp_path):
    points = normal(5, 30, 4)
    svms = fit_ocsvm(points)
    for name, array in svms.to_arrays().items():
        np.save(tmp_path / name, array, allow_pickle=False)
    mapped = {path.stem: np.load(path, mmap_mode="r") for path in tmp_path.iterdir()}
    loaded = OneClassSVMs.from_arrays(mapped)
    assert all(np.shares_memory(array, mapped[name]) for name, array in loaded.to_arrays().items())
    assert torch.equal(loaded.log_ratio(points), svms.log_ratio(points))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("offsets", lambda offsets: offsets + 1, "offsets must rise"),
        ("offsets", lambda offsets: offsets[[0, 2, 1, 3]], "offsets must rise"),
        ("weights", lambda weights: weights[:-1], "do not belong together"),
        ("rho", lambda rho: rho[:-1], "do not belong together"),
        ("vectors", lambda vectors: vectors.astype(float), "vectors must be 2-D float32"),
        ("gamma", None, "missing: gamma"),
    ],
)
def test_damaged_arrays_are_refused(name, damage, message):
    stored = fit_ocsvm(normal(3, 9, 2)).to_arrays()
    array = stored.pop(name)
    with pytest.raises(ValueError, match=message):
        OneClassSVMs.from_arrays(stored | ({name: damage(array)} if damage else {}))


@pytest.mark.parametrize("shape", [(5, 2), (1, 0, 2), (1, 5, 0)])
def test_wrong_shapes_are_refused(shape):
    with pytest.raises(ValueError, match="must have shape"):
        fit_ocsvm(normal(*shape))


@pytest.mark.parametrize("shape", [(5, 2), (2, 5, 2), (3, 5, 3)])
def test_queries_of_the_wrong_shape_are_refused(shape):
    with pytest.raises(ValueError, match=r"shape \[3, m, 2\]"):
        fit_ocsvm(normal(3, 9, 2)).decision(normal(*shape))


@pytest.mark.parametrize("nu", [0, -0.1, 1.01, float("nan")])
def test_nu_out_of_range_is_refused(nu):
    with pytest.raises(ValueError, match="nu must lie"):
        fit_ocsvm(normal(1, 5, 2), nu)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_values_that_are_not_finite_are_refused(value):
    points = normal(3, 9, 2)
    svms = fit_ocsvm(points)
    points[2, 8, 1] = value
    with pytest.raises(ValueError, match="problem 2 has NaN or infinity"):
        fit_ocsvm(points)
    with pytest.raises(ValueError, match="queries must be finite"):
        svms.log_ratio(points)


def test_running_out_of_steps_is_reported(monkeypatch):
    monkeypatch.setattr(smo, "MAX_STEPS_PER_POINT", 0)
    with pytest.raises(UserError, match="did not converge for 3 of 3 problems"):
        fit_ocsvm(normal(3, 40, 8))

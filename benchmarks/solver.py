"""The one-class SVM solver against scikit-learn, and its differentiable term against cvxpylayers."""

from collections.abc import Callable, Iterator

import cvxpy as cp
import numpy as np
import torch
from cvxpylayers.torch import CvxpyLayer
from joblib import Parallel, delayed
from sklearn.svm import OneClassSVM
from torch import Tensor

from benchmarks.timing import Row, median_seconds
from uad_lightning.processes.threads import thread_count
from uad_lightning.solvers import fit_ocsvm, ocsvm_hinge

NU = 0.03
DIMENSIONS = 16
PEER_TOLERANCE = 1e-3
"""scikit-learn's default, in its own scale. It is timed at that, although our solutions are tighter."""


def noise(*shape: int) -> Tensor:
    """Isotropic latents, a hard case: half of 60 points become support vectors."""
    return torch.randn(*shape, DIMENSIONS, generator=torch.Generator().manual_seed(0))


def voxel_latents(problems: int, n: int) -> Tensor:
    """Latents shaped like an encoder's: a small spread, on a few axes mostly, around a large offset."""
    return noise(problems, n) * 0.1 * 0.8 ** torch.arange(DIMENSIONS) + noise(problems, 1)


def correlated(problems: int, n: int, rank: int = 5) -> Tensor:
    """Latents that lie near a subspace of each problem's own."""
    generator = torch.Generator().manual_seed(1)
    weights, axes = (torch.randn(problems, *shape, generator=generator) for shape in ((n, rank), (rank, DIMENSIONS)))
    return weights @ axes + 0.1 * noise(problems, n)


def on_all_cores(function: Callable[[np.ndarray], object], items: np.ndarray) -> list:
    """One share of `items` for each of as many joblib processes as we use threads."""
    return Parallel(thread_count())(map(delayed(function), np.array_split(items, thread_count())))


def fit_each(problems: np.ndarray) -> list[OneClassSVM]:
    return [OneClassSVM(nu=NU, tol=PEER_TOLERANCE).fit(points) for points in problems]


def check_decisions(ours: Tensor, theirs: np.ndarray, n: int) -> None:
    np.testing.assert_allclose(ours.numpy() * NU * n, theirs, rtol=0, atol=3 * PEER_TOLERANCE)


def fit_row(kind: str, points: Tensor, sample: int = 3000) -> Row:
    problems, n, d = points.shape
    few = points[:100]
    theirs = [svm.decision_function(own) for svm, own in zip(fit_each(few.numpy()), few.numpy(), strict=True)]
    check_decisions(fit_ocsvm(few, NU).decision(few), np.stack(theirs), n)
    peer, ours = median_seconds(lambda: on_all_cores(fit_each, points[:sample].numpy()), lambda: fit_ocsvm(points, NU))
    work = f"fit {problems:,} per-voxel OC-SVMs, {n}×{d} each, {kind}"
    return Row(work, f"scikit-learn with joblib, scaled from {sample:,}", peer * problems / sample, ours)


def scan_row(voxels: int = 1_500_000, n: int = 500, sample: int = 500_000) -> Row:
    latents = noise(1, voxels)

    def theirs() -> np.ndarray:
        (svm,) = fit_each(latents[:, :n].numpy())
        return np.concatenate(on_all_cores(svm.decision_function, latents[0, :sample].numpy()))

    def ours() -> Tensor:
        return fit_ocsvm(latents[:, :n], NU).decision(latents)

    check_decisions(ours()[0, :sample], theirs(), n)
    peer, own = median_seconds(theirs, ours)
    work = f"score {voxels:,} voxels with psOC-SVM, latents given"
    return Row(work, f"scikit-learn with joblib, scaled from {sample:,}", peer * voxels / sample, own)


def layer_hinge(h: int) -> Callable[[Tensor], Tensor]:
    """The expander's loss for latents `[groups, 2h, d]`, with a cvxpylayers problem that is compiled once."""
    variable, root, bound = cp.Variable(h), cp.Parameter((h, h)), 1 / (NU * h)
    constraints = [variable >= 0, variable <= bound, cp.sum(variable) == 1]
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(root @ variable)), constraints), [root], [variable])

    def hinge(latents: Tensor) -> Tensor:
        first = latents[:, :h].double()
        points = torch.cat([first, latents[:, h:].detach()], 1) / first.std(1, correction=0, keepdim=True)
        squares = points.square().sum(-1)
        kernel = torch.exp((2 * points @ points[:, :h].mT - squares[:, :, None] - squares[:, None, :h]) / DIMENSIONS)
        (alpha,) = layer(torch.linalg.cholesky(kernel[:, :h]).mT)
        sums = (kernel @ alpha[..., None])[..., 0]
        free = (alpha > 1e-3) & (alpha < bound - 1e-3)
        return torch.relu((sums[:, :h] * free).sum(1, keepdim=True) / free.sum(1, keepdim=True) - sums[:, h:]).float()

    return hinge


def hinge_row(groups: int, h: int, repeats: int) -> Row:
    latents, peer_hinge = noise(groups, 2 * h).requires_grad_(), layer_hinge(h)
    results = {}

    def step(name: str, hinge: Callable[[Tensor], Tensor]) -> None:
        loss = hinge(latents)
        results[name] = loss.detach(), torch.autograd.grad(loss.sum(), latents)[0]

    # Our term is serial, and torch's threads only slow the peer's small operations down.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        peer, ours = median_seconds(
            lambda: step("peer", peer_hinge), lambda: step("ours", lambda z: ocsvm_hinge(z, NU).loss), repeats=repeats
        )
    finally:
        torch.set_num_threads(threads)
    for found, expected in zip(results["ours"], results["peer"], strict=True):
        # The peer runs at its default accuracy.
        np.testing.assert_array_less(float((found - expected).norm() / expected.norm()), 0.02)
    work = f"OC-SVM loss, forward and backward, {groups} × ({h}+{h}) latents"
    return Row(work, "cvxpylayers", peer, ours)


def rows() -> Iterator[Row]:
    yield fit_row("offset latents", voxel_latents(40_000, 60))
    yield fit_row("isotropic noise", noise(40_000, 60))
    yield fit_row("rank 5 plus noise", correlated(40_000, 60))
    yield scan_row()
    yield hinge_row(16, 30, repeats=9)
    yield hinge_row(1, 500, repeats=3)

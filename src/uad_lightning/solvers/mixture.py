"""Mixtures of multiple-scale t distributions (Forbes and Wraith, 2014), fitted by online EM (Pinon 2024, IV.1.3).

A component has a centre μ and orthonormal axes dₘ. Its density is the product of Student densities of eₘ = dₘᵀ(y − μ),
each with a squared scale Aₘ and νₘ degrees of freedom. Each Student is a Gaussian whose precision has a hidden factor,
and the E-step finds that factor's mean u and its logarithm's mean v, as well as the responsibilities t.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from scipy.special import digamma, gammaln

from uad_lightning.compiled.jit import compiled, reduction, run_all, spans

BATCH = 512
MIN_STEPS = 400
"""A small sample is gone through again for about this many steps."""
FORGETTING = 0.6
DEGREES = np.geomspace(1, 200, 512)
"""The range of ν, as the grid on which its equation is inverted. Near-Gaussian data has no root, and gets the end."""

_START_BATCHES, _START_SHARE, _STARTS, _START_ITERATIONS = 16, 0.98, 3, 50
_MOST_PASSES = 20
_LEAST_VARIANCE = 1e-6  # as a share of the data's, so that duplicates cannot make a component a spike
_LEAST_RESPONSIBILITY = 1e-12  # keeps the statistics of a component with no points defined
_LOG_MINUS_DIGAMMA = np.log(DEGREES / 2) - digamma(DEGREES / 2)


@dataclass(frozen=True, eq=False)
class StudentMixture:
    """K components in d dimensions, as float64 arrays.

    Attributes:
        shares: `[K]`, which sum to 1.
        centres: `[K, d]`.
        axes: `[K, d, d]`, an axis in each row.
        scales: `[K, d]`, the A.
        degrees: `[K, d]`, the ν.
    """

    shares: np.ndarray
    centres: np.ndarray
    axes: np.ndarray
    scales: np.ndarray
    degrees: np.ndarray

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `to_arrays`. Other keys are ignored."""
        return cls(**{field.name: arrays[field.name] for field in fields(cls)})

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """`[n]`, for `points` `[n, d]`."""
        return _in_batches(lambda batch: self._expect(batch)[0], points)

    def proximity(self, points: np.ndarray) -> np.ndarray:
        """maxₘ Σₖ tₖuₖₘ, `[n]`. It is small for a point that lies in the tails along every axis."""

        def of(batch: np.ndarray) -> np.ndarray:
            _, responsibilities, spreads, _ = self._expect(batch)
            return np.einsum("kn,kmn->mn", responsibilities, (1 + 1 / self.degrees)[..., None] / spreads).max(axis=0)

        return _in_batches(of, points)

    @cached_property
    def _terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The affine maps `[K·d, d + 1]` from y to e/√(νA), and the log densities `[K]` at the centres."""
        squares = self.degrees * self.scales
        maps = np.concatenate([self.axes, -self.axes @ self.centres[..., None]], axis=2) / np.sqrt(squares)[..., None]
        peaks = gammaln((self.degrees + 1) / 2) - gammaln(self.degrees / 2) - np.log(math.pi * squares) / 2
        return maps.reshape(squares.size, -1), np.log(self.shares) + peaks.sum(axis=1)

    def _expect(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """For `_columns`: the log density `[n]`, t `[K, n]`, and 1 + e²/(νA) and its logarithm, both `[K, d, n]`."""
        maps, peaks = self._terms
        spreads = (maps @ columns).reshape(*self.scales.shape, -1)
        spreads *= spreads
        spreads += 1
        logs = np.log(spreads)
        joint = peaks[:, None] - ((self.degrees[:, None] + 1) / 2 @ logs)[:, 0]
        highest = joint.max(axis=0)
        responsibilities = np.exp(np.maximum(joint - highest, -700))
        sums = responsibilities.sum(axis=0)
        return highest + np.log(sums), responsibilities / sums, spreads, logs


def _columns(points: np.ndarray) -> np.ndarray:
    """`points` `[n, d]` as float64 `[d + 1, n]`, with a last row of ones."""
    columns = np.ones((points.shape[1] + 1, len(points)))
    columns[:-1] = points.T
    return columns


def _in_batches(function: Callable[[np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
    return np.concatenate(run_all(lambda span: function(_columns(points[span])), spans(len(points), BATCH)))


def fit_mixture(chunks: Iterable[np.ndarray], components: int, seed: int = 0) -> StudentMixture:
    """Fit on `chunks` `[n, d]`, holding one at a time. Each must be a fair sample, but need not be shuffled.

    Every batch moves the running means of the E-step's statistics by a step of (i + 1)^−0.6, and is followed by an
    M-step. The start is a Gaussian mixture on part of the first chunk, then ordinary EM on that part: ν settles too
    slowly for the shrinking steps alone.

    Raises:
        ValueError: if there is no chunk, or one has the wrong shape, too few points or a value that is not finite.
    """
    rng, checked = np.random.default_rng(seed), (_checked(chunk, components) for chunk in chunks)
    if (first := next(checked, None)) is None:
        raise ValueError("chunks must hold at least one array.")
    sample = rng.choice(first, min(len(first), _START_BATCHES * BATCH), replace=False).astype(np.float64)
    # Second moments about a distant origin would lose their digits.
    origin = np.median(sample, axis=0)
    sample -= origin
    floor = _LEAST_VARIANCE * (np.median(np.square(sample).mean(axis=1)) or sample.var() or 1.0)
    mixture = _start(sample, components, floor, seed)
    passes = chain(iter([first] * min(math.ceil(MIN_STEPS * BATCH / len(first)), _MOST_PASSES)), checked)
    del first  # a spent iterator lets go of its list, and so of the chunk
    for _ in range(_START_ITERATIONS):
        running = _statistics(mixture, sample)
        mixture = _maximise(running, mixture, floor)
    for step, batch in enumerate(_batches(passes, rng), start=_START_BATCHES):
        running += (step + 1) ** -FORGETTING * (_statistics(mixture, batch - origin) - running)
        mixture = _maximise(running, mixture, floor)
    return StudentMixture.from_arrays(mixture.to_arrays() | {"centres": mixture.centres + origin})


def _checked(chunk: np.ndarray, components: int) -> np.ndarray:
    if chunk.ndim != 2 or len(chunk) < 2 * components or not chunk.size:
        raise ValueError(f"A chunk must have shape [n ≥ {2 * components}, d ≥ 1], but has {list(chunk.shape)}.")
    if not np.isfinite(chunk).all():
        raise ValueError("A chunk must be finite, but holds NaN or infinity.")
    return chunk


def _batches(chunks: Iterable[np.ndarray], rng: np.random.Generator) -> Iterator[np.ndarray]:
    for chunk in chunks:
        for rows in np.array_split(rng.permutation(len(chunk)), math.ceil(len(chunk) / BATCH)):
            yield chunk.take(rows, axis=0)


def _start(sample: np.ndarray, components: int, floor: float, seed: int) -> StudentMixture:
    """The farthest points are left out, since a Gaussian mixture would spend components on them."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    kept = sample[np.argsort(np.square(sample).sum(axis=1))[: math.ceil(_START_SHARE * len(sample))]]
    gaussians = GaussianMixture(components, reg_covar=floor, max_iter=15, n_init=_STARTS, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        gaussians.fit(kept)
    variances, axes = np.linalg.eigh(gaussians.covariances_)
    degrees = np.full_like(variances, 10)
    return StudentMixture(gaussians.weights_, gaussians.means_, axes.mT.copy(), variances.clip(min=floor), degrees)


def _statistics(mixture: StudentMixture, points: np.ndarray) -> np.ndarray:
    """The E-step's means for each component and axis: of t, tv, and tu times the lower triangle of (y, 1)(y, 1)ᵀ."""
    columns, (components, d) = _columns(points), mixture.scales.shape
    _, responsibilities, spreads, logs = mixture._expect(columns)
    weights, nu = np.maximum(responsibilities, _LEAST_RESPONSIBILITY) / len(points), mixture.degrees[..., None]
    products = np.empty(((d + 1) * (d + 2) // 2, len(points)))
    _multiply_rows(columns, products)
    moments = np.divide(weights[:, None], spreads, out=spreads).reshape(components * d, -1) @ products.T
    shares = np.broadcast_to(weights.sum(axis=1)[:, None, None], nu.shape)
    log_factors = shares * (digamma((nu + 1) / 2) - np.log(nu / 2)) - logs @ weights[..., None]
    return np.concatenate([shares, log_factors, moments.reshape(components, d, -1) * (1 + 1 / nu)], axis=2)


def _maximise(statistics: np.ndarray, last: StudentMixture, floor: float) -> StudentMixture:
    """The M-step. The axes get one sweep of plane rotations, from where they were."""
    (components, d), shares = last.scales.shape, statistics[:, 0, 0]
    means = statistics / shares[:, None, None]
    axes, offsets, scales = last.axes.copy(), np.empty((components, d)), last.scales.copy()
    _place_axes(means[..., 2:], floor, np.empty((d, d, d)), np.empty((d, d)), axes, offsets, scales)
    degrees = np.interp(means[..., 1] - means[..., -1] + 1, -_LOG_MINUS_DIGAMMA, DEGREES)
    return StudentMixture(shares / shares.sum(), np.einsum("km,kmj->kj", offsets, axes), axes, scales, degrees)


@compiled
def _multiply_rows(rows: np.ndarray, products: np.ndarray) -> None:
    """Fill `products` with `rows[i] * rows[j]` for j ≤ i, in C order."""
    at = 0
    for i in range(len(rows)):
        for j in range(i + 1):
            for point in range(rows.shape[1]):
                products[at, point] = rows[i, point] * rows[j, point]
            at += 1


@reduction
def _form(matrix: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """aᵀMa, aᵀMb and bᵀMb."""
    aa, ab, bb = 0.0, 0.0, 0.0
    for i in range(len(a)):
        to_a, to_b = 0.0, 0.0
        for j in range(len(a)):
            to_a += matrix[i, j] * a[j]
            to_b += matrix[i, j] * b[j]
        aa, ab, bb = aa + a[i] * to_a, ab + a[i] * to_b, bb + b[i] * to_b
    return aa, ab, bb


@compiled
def _place_axes(
    moments: np.ndarray,
    floor: float,
    scatters: np.ndarray,
    means: np.ndarray,
    axes: np.ndarray,
    offsets: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Turn each pair of `axes` to minimise Σₘ dₘᵀWₘdₘ/Aₘ, then update `scales`, and fill `offsets` with dₘᵀμ.

    Wₘ = S₂ₘ − s₁ₘs₁ₘᵀ/s₃ₘ comes from `moments`. `scatters` `[d, d, d]` and `means` `[d, d]` are scratch.
    """
    components, d = scales.shape
    for k in range(components):
        for m in range(d):
            own, at = moments[k, m], 0
            for i in range(d):
                means[m, i] = own[i - d - 1] / own[-1]
                for j in range(i + 1):
                    scatters[m, i, j] = scatters[m, j, i] = own[at] - means[m, i] * own[j - d - 1]
                    at += 1
        for a in range(d):
            for b in range(a):
                first, second = _form(scatters[a], axes[k, a], axes[k, b]), _form(scatters[b], axes[k, a], axes[k, b])
                across = first[1] / scales[k, a] - second[1] / scales[k, b]
                along = (first[2] - first[0]) / scales[k, a] - (second[2] - second[0]) / scales[k, b]
                angle = math.atan2(-2 * across, along) / 2
                cos, sin = math.cos(angle), math.sin(angle)
                for i in range(d):
                    x, y = axes[k, a, i], axes[k, b, i]
                    axes[k, a, i], axes[k, b, i] = cos * x + sin * y, cos * y - sin * x
        for m in range(d):
            scales[k, m] = max(_form(scatters[m], axes[k, m], axes[k, m])[0], floor)
            offsets[k, m] = 0.0
            for i in range(d):
                offsets[k, m] += axes[k, m, i] * means[m, i]

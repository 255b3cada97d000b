"""The greedy k-centre coreset, and distances to the nearest of a set of points."""

import numpy as np
import torch
from torch import Tensor

PROJECTED_SIZE = 128
SHORTLIST = 1024
QUERIES_AT_ONCE, POINTS_AT_ONCE = 512, 1024
"""A block of their distances stays in a CPU's cache."""


def greedy_coreset(points: Tensor, count: int, seed: int) -> Tensor:
    """The indices of at most `count` of `points` `[n, d]`: a random one, then always the farthest from those so far.

    Longer points are first projected at random, which keeps their distances roughly. The farthest points are put on a
    shortlist, and chosen among themselves for as long as the best of them beats every other point's last distance.
    That gives the plain loop's choice, with one matrix product for each shortlist instead of a pass for each member.
    """
    generator = torch.Generator().manual_seed(seed)
    points = points - points.mean(dim=0)
    if points.shape[1] > PROJECTED_SIZE:
        points = points @ torch.randn(points.shape[1], PROJECTED_SIZE, generator=generator).to(points.device)
    chosen = [torch.randint(len(points), (1,), generator=generator).to(points.device)]
    norms = points.square().sum(dim=1)
    distances = torch.full_like(norms, torch.inf)
    while (left := count - sum(map(len, chosen))) > 0:
        distances = distances.minimum(norms + _least_without_norm(points, points[chosen[-1]]))
        distances[chosen[-1]] = 0
        farthest, listed = distances.topk(min(SHORTLIST, len(points)))
        if farthest[0] <= 0:
            break
        between = torch.cdist(points[listed], points[listed]).square().fill_diagonal_(0)
        chosen.append(listed[_choose(farthest.cpu().numpy().copy(), between.cpu().numpy(), left)])
    return torch.cat(chosen)


def nearest_distances(queries: Tensor, points: Tensor) -> Tensor:
    """The Euclidean distance `[m]` from each of `queries` `[m, d]` to the nearest of `points` `[n, d]`."""
    return (queries.square().sum(dim=1) + _least_without_norm(queries, points)).clamp(min=0).sqrt()


def _least_without_norm(queries: Tensor, points: Tensor) -> Tensor:
    """For each query q, the least ‖p‖² − 2 p·q over the points p."""
    norms, least = points.square().sum(dim=1), queries.new_full((len(queries),), torch.inf)
    width = min(len(points), POINTS_AT_ONCE)
    height = QUERIES_AT_ONCE * POINTS_AT_ONCE // width * (64 if queries.is_cuda else 1)
    for block, block_norms in zip(points.split(width), norms.split(width), strict=True):
        for part, found in zip(queries.split(height), least.split(height), strict=True):
            torch.minimum(found, torch.addmm(block_norms, part, block.T, alpha=-2).amin(dim=1), out=found)
    return least


def _choose(distances: np.ndarray, between: np.ndarray, most: int) -> list[int]:
    """The greedy choice within a shortlist, whose squared `distances` to the coreset are in falling order."""
    chosen: list[int] = []
    others = distances[-1]
    while len(chosen) < most and distances[best := int(distances.argmax())] >= others and distances[best] > 0:
        chosen.append(best)
        np.minimum(distances, between[best], out=distances)
    return chosen

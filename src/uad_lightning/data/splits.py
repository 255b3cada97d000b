"""Seeded splits by participant, balanced on age, sex and site."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.files import digest
from uad_lightning.core.records import ScanRecord, Split

SPLITS: tuple[Split, ...] = ("train", "val", "calibration", "test")
DEFAULT_SHARES = (9, 2, 2, 2)
MIN_CALIBRATION = 19
"""The smallest p-value that n controls can give is 1 / (n + 1), so a false-alarm rate of 5% needs 19."""
AMPLE_CONTROLS = 50
"""From this many on, the other splits can spare what calibration lacks."""
MIN_LEFT = 2
MAX_DEALS = 100


@dataclass(frozen=True)
class _Person:
    name: str
    site: str
    sex: str
    age: float | None


def assign_splits(records: Sequence[ScanRecord], seed: int, shares: Sequence[float] | None = None) -> list[ScanRecord]:
    """`records` in the same order, each with a split that depends only on the seed and on who is in the table.

    Anyone with a patient row is tested. The others are divided among `SPLITS` in proportion to `shares`.
    """
    _require_shares(shares, SPLITS)
    people = _controls(records, seed)
    counts = _counts(len(people), shares or DEFAULT_SHARES, top_up=shares is None and len(people) >= AMPLE_CONTROLS)
    return _labelled(records, _deal(people, counts, seed))


def assign_folds(
    records: Sequence[ScanRecord], folds: int, seed: int, shares: Sequence[float] | None = None
) -> list[list[ScanRecord]]:
    """`records` once per fold. Each control is tested in one fold, and `shares` divides those that are not."""
    _require_shares(shares, SPLITS[:-1])
    people = _controls(records, seed)
    if not 2 <= folds <= len(people):
        raise UserError(f"--folds is {folds}, but it must be from 2 to the number of controls, which is {len(people)}.")
    top_up = shares is None and len(people) >= AMPLE_CONTROLS
    tables: list[list[ScanRecord]] = []
    for tested in map(set, _deal(people, _counts(len(people), [1] * folds), seed)):
        rest = [person for person in people if person not in tested]
        counts = _counts(len(rest), shares or DEFAULT_SHARES[:-1], top_up)
        tables.append(_labelled(records, _deal(rest, counts, [seed, len(tables)])))
    return tables


def _require_shares(shares: Sequence[float] | None, splits: Sequence[str]) -> None:
    if shares is not None and not (len(shares) == len(splits) and min(shares) >= 0 and 0 < sum(shares) < math.inf):
        raise UserError(
            f"--shares is {' '.join(f'{share:g}' for share in shares)}, but {len(splits)} numbers were expected, for "
            f"{', '.join(splits)}. None may be negative, and one must be above 0."
        )


def _controls(records: Sequence[ScanRecord], seed: int) -> list[_Person]:
    """Those with no patient row, in an order that puts similar people side by side."""
    rows = defaultdict(list)
    for record in records:
        rows[record.participant_id].append(record)
    people = [
        _Person(
            name,
            min((record.site for record in own if record.site), default=""),
            min((record.sex for record in own if record.sex), default=""),
            min((record.age for record in own if record.age is not None), default=None),
        )
        for name, own in rows.items()
        if all(record.group != "patient" for record in own)
    ]
    return sorted(people, key=lambda p: (p.site, p.sex, p.age is None, p.age or 0, digest([seed, p.name])))


def _counts(total: int, shares: Sequence[float], top_up: bool = False) -> list[int]:
    """Whole numbers in proportion to `shares`, by largest remainder. With `top_up`, calibration gets its minimum."""
    exact = [total * (share / sum(shares)) for share in shares]
    counts = [math.floor(value) for value in exact]
    for index in sorted(range(len(shares)), key=lambda i: counts[i] - exact[i])[: total - sum(counts)]:
        counts[index] += 1
    if top_up:
        calibration = SPLITS.index("calibration")
        for donor in reversed(range(len(counts))):
            if donor != calibration:
                moved = max(0, min(MIN_CALIBRATION - counts[calibration], counts[donor] - MIN_LEFT))
                counts[donor] -= moved
                counts[calibration] += moved
    return counts


def _deal(people: Sequence[_Person], counts: Sequence[int], seed: object) -> list[list[_Person]]:
    """Hands of `counts` people. Each takes one from every stretch of the order, and the most even deal is kept."""
    if not people:
        return [[] for _ in counts]
    # Unlike shuffles, `random()` gives the same numbers under every version of Python.
    rng, traits = random.Random(digest(seed)), _traits(people)
    sizes = np.maximum(counts, 1)[:, None]

    def draw() -> np.ndarray:
        places = [((rank + rng.random()) / count, hand) for hand, count in enumerate(counts) for rank in range(count)]
        return np.array([hand for _, hand in sorted(places)])

    def unevenness(hands: np.ndarray) -> float:
        sums = np.array([traits[hands == hand].sum(axis=0) for hand in range(len(counts))])
        return round(float((sums**2 / sizes).sum()), 9)

    # Chance evens out a large cohort by itself.
    best = min((draw() for _ in range(max(1, min(MAX_DEALS, 100_000 // len(people))))), key=unevenness)
    return [[people[index] for index in np.flatnonzero(best == hand)] for hand in range(len(counts))]


def _traits(people: Sequence[_Person]) -> np.ndarray:
    """Centred columns `[people, traits]`: age in standard deviations, and an indicator of each site and sex."""
    known = [person.age for person in people if person.age is not None] or [0.0]
    mean, spread = np.mean(known), np.std(known) or 1.0
    columns = [np.array([0 if person.age is None else (person.age - mean) / spread for person in people])]
    for values in (np.array([person.site for person in people]), np.array([person.sex for person in people])):
        columns += [values == value for value in np.unique(values)]
    traits = np.column_stack(columns).astype(float)
    return traits - traits.mean(axis=0)


def _labelled(records: Sequence[ScanRecord], hands: Sequence[Sequence[_Person]]) -> list[ScanRecord]:
    splits = {person.name: split for split, hand in zip(SPLITS, hands, strict=False) for person in hand}
    return [replace(record, split=splits.get(record.participant_id, "test")) for record in records]

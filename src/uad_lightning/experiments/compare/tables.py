"""The tables of a comparison. The unit is the participant: sessions, folds and seeds are averaged within each."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from uad_lightning.core.records import person_key
from uad_lightning.experiments.entries import Entry
from uad_lightning.metrics import VOXEL_METRICS, statistics
from uad_lightning.metrics.statistics import defined, deviation, nan_mean
from uad_lightning.metrics.truth import CLUSTER_METRICS
from uad_lightning.scoring.evaluations import Cells, Evaluation, number
from uad_lightning.scoring.strata import STRATA

Row = dict[str, Any]
LEVEL, PAIRED_ALPHA, THESIS_ALPHA = 0.95, 0.05, 0.01
CHANCE = "chance"


@dataclass(frozen=True)
class ShownMetric:
    """A metric as tables show it. `sign` is −1 if lower is better, and a `share` is a mean of verdicts."""

    title: str
    table: str
    sign: int = 1
    highest: float = 1.0
    lowest: float = 0.0
    share: bool = False


MEASURES = {
    "auroc": ShownMetric("AU ROC", "voxels"),
    "auroc30": ShownMetric("AU ROC 30", "voxels"),
    "aupr": ShownMetric("AU PR", "voxels"),
    "aupro": ShownMetric("AU PRO", "voxels"),
    "aupro30": ShownMetric("AU PRO 30", "voxels"),
    "best_dice": ShownMetric("Best Dice (oracle)", "voxels"),
    "dataset_dice": ShownMetric("Dice at one threshold (oracle)", "voxels"),
    "controls_flagged": ShownMetric("Controls flagged", "threshold", sign=-1, share=True),
    "patients_flagged": ShownMetric("Patients flagged", "threshold", share=True),
    "dice": ShownMetric("Dice", "threshold"),
    "hd95_mm": ShownMetric("HD95 (mm)", "threshold", sign=-1, highest=math.inf),
    "volume_error": ShownMetric("Volume error", "threshold", sign=-1, highest=math.inf),
    "false_clusters": ShownMetric("False clusters per scan", "threshold", sign=-1, highest=math.inf),
    "lesion_f1": ShownMetric("Lesion F1", "lesions"),
    "lesion_precision": ShownMetric("Clusters on lesions", "lesions"),
    "lesion_sensitivity": ShownMetric("Lesions found", "lesions"),
    "small_found": ShownMetric("Found, under 0.1 mL", "lesions"),
    "medium_found": ShownMetric("Found, 0.1 to 1 mL", "lesions"),
    "large_found": ShownMetric("Found, 1 mL or more", "lesions"),
    "scan_auroc": ShownMetric("Scan AU ROC", "pooled"),
    "psnr": ShownMetric("PSNR (dB)", "reconstructions", highest=math.inf, lowest=-math.inf),
    "ssim": ShownMetric("SSIM", "reconstructions", lowest=-1.0),
}
COLUMNS = (*MEASURES, "prevalence")
POOLED = (*VOXEL_METRICS, "scan_auroc")
SCOPES: tuple[tuple[str, ...], ...] = (
    ("site",),
    ("label",),
    ("label", "site"),
    ("defect",),
    ("disease",),
    ("disease", "severity"),
)
SCOPES += tuple((name,) for name in STRATA)


@dataclass(frozen=True)
class Stratum:
    """The rows that have `cells` in `columns`."""

    columns: tuple[str, ...] = ()
    cells: tuple[str, ...] = ()

    @property
    def about(self) -> Row:
        return {"scope": "_".join(self.columns) or "overall", "stratum": ", ".join(self.cells) or None}

    def rows(self, evaluation: Evaluation, detector: str) -> Iterator[Cells]:
        rows = (
            [*evaluation.label_rows, *evaluation.missed_by_label] if "label" in self.columns else evaluation.stratified
        )
        return (row for row in rows if row["detector"] == detector and tuple(map(row.get, self.columns)) == self.cells)


OVERALL = Stratum()


class Comparison:
    """The summaries and tests of some entries. With a `reference`, only the pairs with that entry are tested."""

    def __init__(self, entries: Sequence[Entry], reference: str | None = None) -> None:
        self.entries, self.reference = entries, reference
        self.evaluations = list(dict.fromkeys(one for row in entries for one in row.evaluations))
        rows = [row for one in self.evaluations for row in one.stratified]
        self.participants = {person_key(row["participant_id"]): row["participant_id"] for row in rows}
        self._places = {key: place for place, key in enumerate(self.participants)}
        self._values: dict[tuple[Entry, Stratum], np.ndarray] = {}
        labelled = [row for one in self.evaluations for row in (*one.label_rows, *one.missed_by_label)]
        self.strata = [OVERALL, *_strata([*rows, *labelled])]

    def per_participant(self, scans: Iterable[tuple[str, np.ndarray]], shape: tuple[int, ...]) -> np.ndarray:
        """The mean of each participant's defined values, `[participants, *shape]`, from (id, values) pairs."""
        totals, counts = np.zeros((2, len(self.participants), *shape))
        for participant, values in scans:
            place, known = self._places[person_key(participant)], ~np.isnan(values)
            totals[place] += np.where(known, values, 0)
            counts[place] += known
        with np.errstate(invalid="ignore"):
            return totals / counts

    def by_seed(self, entry: Entry, stratum: Stratum = OVERALL) -> np.ndarray:
        """`[seeds, participants, COLUMNS]`, NaN where undefined."""

        def one_seed(folds: Sequence[Evaluation]) -> np.ndarray:
            rows = (row for one in folds for row in stratum.rows(one, entry.detector))
            return self.per_participant(((row["participant_id"], _values(row)) for row in rows), (len(COLUMNS),))

        if (entry, stratum) not in self._values:
            self._values[entry, stratum] = np.stack([one_seed(folds) for folds in entry.runs.values()])
        return self._values[entry, stratum]

    def values(self, entry: Entry, metric: str, stratum: Stratum = OVERALL) -> np.ndarray:
        """One value for each participant, NaN where undefined."""
        return nan_mean(self.by_seed(entry, stratum)[..., COLUMNS.index(metric)])

    def having(self, metric: str, stratum: Stratum = OVERALL) -> dict[Entry, np.ndarray]:
        """The `values` of the rows that have any."""
        values = {row: self.values(row, metric, stratum) for row in self.entries}
        return {row: found for row, found in values.items() if defined(found).size}

    def _competing(self, metric: str, stratum: Stratum) -> dict[Entry, np.ndarray]:
        """The rows that can be the best. None may win by finding nothing.

        So `blind` does not compete on false alarms, nor a row on the `CLUSTER_METRICS` of fewer patients than another.
        """
        false_alarms = MEASURES[metric].sign < 0
        rows = {
            row: own
            for row, own in self.having(metric, stratum).items()
            if not (false_alarms and row.detector == "blind")
        }
        most = max((defined(own).size for own in rows.values()), default=0)
        return {row: own for row, own in rows.items() if metric not in CLUSTER_METRICS or defined(own).size == most}

    def best(self, metric: str, stratum: Stratum = OVERALL) -> list[str]:
        """The names of the rows that share the best mean."""
        means = {
            row.name: round(MEASURES[metric].sign * float(nan_mean(values)), statistics.DECIMALS)
            for row, values in self._competing(metric, stratum).items()
        }
        return [name for name, mean in means.items() if mean == max(means.values())]

    @cached_property
    def metrics(self) -> list[str]:
        return [metric for metric in MEASURES if self.having(metric)]

    @cached_property
    def summary(self) -> list[Row]:
        """A line for each stratum, metric and row, and for chance.

        Where Kruskal-Wallis finds a difference, the rows with the best mean are `best`. They are `leading` too, as are
        those that Dunn's test does not put below them.
        """
        leading = {
            (line["scope"], line["stratum"], line["metric"], name)
            for line in self.kruskal_dunn
            for name in (line["best"], *([] if line["worse"] else [line["other"]]))
            if line["kruskal_p"] < THESIS_ALPHA
        }
        lines = []
        for stratum in self.strata:
            for metric in (metric for metric in self.metrics if self.having(metric, stratum)):
                about = stratum.about | {"metric": metric}
                best = self.best(metric, stratum)
                for row in self.entries:
                    leads = (*about.values(), row.name) in leading
                    verdict = {"best": leads and row.name in best, "leading": leads}
                    lines.append(about | _names(row) | self.estimate(row, metric, stratum) | verdict)
                if not math.isnan(chance := self.chance(metric, stratum)):
                    lines.append(about | {"name": CHANCE, "mean": chance})
        return lines + self._pooled()

    def _pooled(self) -> list[Row]:
        """Values over all the pixels of 2D pictures. They belong to no participant, so they get no interval or test."""
        found: dict[tuple[str, str | None], dict[Entry, dict[str | None, list[list[float]]]]] = {}
        for row in self.entries:
            for seed, folds in row.runs.items():
                for cells in (cells for one in folds for cells in one.pooled_rows if cells["detector"] == row.detector):
                    seeds = found.setdefault((cells["scope"], cells.get("defect")), {}).setdefault(row, {})
                    seeds.setdefault(seed, []).append(
                        [number(cells, f"{name}_mean") for name in (*POOLED, "prevalence")]
                    )
        lines = []
        for (scope, defect), rows in found.items():
            by_seed = {row: np.stack([nan_mean(np.array(f)) for f in seeds.values()]) for row, seeds in rows.items()}
            shares = np.concatenate([values[:, -1] for values in by_seed.values()])
            for index, metric in enumerate(POOLED):
                about = {"scope": scope, "stratum": defect, "metric": metric}
                for row, values in by_seed.items():
                    mean = {"mean": float(nan_mean(values[:, index]))}
                    lines.append(about | _names(row) | mean | _over_seeds(row, values[:, index]))
                lines.append(about | {"name": CHANCE, "mean": _chance(metric, shares)})
        return lines

    def estimate(self, row: Entry, metric: str, stratum: Stratum = OVERALL) -> Row:
        """The mean over participants, with its spread and interval."""
        measure, values = MEASURES[metric], self.values(row, metric, stratum)
        interval = (statistics.share_interval if measure.share else statistics.bootstrap_interval)(values, LEVEL)
        low, high = np.clip(interval, measure.lowest, measure.highest).tolist()
        seeds = self.by_seed(row, stratum)[..., COLUMNS.index(metric)]
        seeds = seeds[~np.isnan(seeds).all(axis=1)]
        # Seeds are compared on the participants that all of them have.
        seed_means = nan_mean(seeds.T[~np.isnan(seeds).any(axis=0)])
        return {
            "participants": defined(values).size,
            "mean": float(nan_mean(values)),
            "std": deviation(values),
            "ci_low": low,
            "ci_high": high,
        } | _over_seeds(row, seed_means)

    def chance(self, metric: str, stratum: Stratum = OVERALL) -> float:
        shares = nan_mean(np.stack([self.values(row, "prevalence", stratum) for row in self.entries]))
        return _chance(metric, shares)

    @cached_property
    def paired(self) -> list[Row]:
        """Signed-rank tests over all participants. Holm's correction covers the pairs of one metric."""
        return [line for metric in self.metrics for line in self._paired(metric)]

    def _paired(self, metric: str) -> list[Row]:
        measure, values, lines = MEASURES[metric], self.having(metric), []
        span = measure.highest - measure.lowest
        for pair in combinations(values, 2):
            first, second = pair[::-1] if pair[0].name == self.reference else pair
            differences = defined(values[first] - values[second]).round(statistics.DECIMALS)
            if self.reference in (None, second.name) and differences.size:
                low, high = np.clip(statistics.bootstrap_interval(differences, LEVEL), -span, span).tolist()
                line: Row = {"metric": metric, "first": first.name, "second": second.name}
                line |= {"participants": differences.size, "difference": float(differences.mean())}
                line |= {"ci_low": low, "ci_high": high}
                line |= {"first_better": int((measure.sign * differences > 0).sum())}
                line |= {"second_better": int((measure.sign * differences < 0).sum())}
                lines.append(line | {"p": statistics.signed_rank_p(differences)})
        adjusted = statistics.holm([line["p"] for line in lines]).tolist()
        return [line | {"p_holm": p, "significant": p < PAIRED_ALPHA} for line, p in zip(lines, adjusted, strict=True)]

    @cached_property
    def kruskal_dunn(self) -> list[Row]:
        """The thesis's procedure in each stratum: the row with the best mean against each other one."""
        return [line for stratum in self.strata for name in self.metrics for line in self._kruskal_dunn(name, stratum)]

    def _kruskal_dunn(self, metric: str, stratum: Stratum) -> Iterator[Row]:
        groups = {row.name: MEASURES[metric].sign * values for row, values in self._competing(metric, stratum).items()}
        if len(groups) < 2:
            return
        names, test = list(groups), statistics.kruskal_dunn(list(groups.values()))
        best = names.index(self.best(metric, stratum)[0])
        for other in (index for index in range(len(names)) if index != best):
            p = float(test.dunn[best, other])
            worse = max(p, test.p) < THESIS_ALPHA and test.mean_ranks[other] < test.mean_ranks[best]
            about = stratum.about | {"metric": metric, "kruskal_p": test.p}
            yield about | {"best": names[best], "other": names[other], "dunn_p": p, "worse": bool(worse)}

    def participant_rows(self) -> list[Row]:
        """The values that the overall intervals and tests are made from."""
        return [
            {"participant_id": participant, "name": row.name} | dict(zip(COLUMNS, values.tolist(), strict=True))
            for row in self.entries
            for participant, values in zip(self.participants.values(), nan_mean(self.by_seed(row)), strict=True)
        ]


def _strata(rows: Sequence[Cells]) -> Iterator[Stratum]:
    """A second column counts only where it divides the first one's strata further, as must one of `STRATA`."""
    found = {
        columns: {tuple(row[name] for name in columns) for row in rows if row.keys() >= set(columns)}
        for columns in SCOPES
    }
    for columns, strata in found.items():
        undivided = len(found[columns[:1]]) if columns[1:] else int(columns[0] in STRATA)
        if len(strata) > undivided:
            yield from (Stratum(columns, cells) for cells in sorted(strata))


def _names(row: Entry) -> Row:
    return {"name": row.name, "method": row.name if row.is_baseline else row.method, "detector": row.detector}


def _over_seeds(row: Entry, means: np.ndarray) -> Row:
    """A baseline has no seed."""
    if row.is_baseline:
        return {"seeds": None, "seed_std": math.nan}
    return {"seeds": defined(means).size, "seed_std": deviation(means)}


def _chance(metric: str, prevalences: np.ndarray) -> float:
    """What a constant map scores, or NaN for a metric that has no such level."""
    by_prevalence = {
        "aupr": prevalences,
        **dict.fromkeys(("best_dice", "dataset_dice"), 2 * prevalences / (1 + prevalences)),
    }
    if metric in by_prevalence:
        return float(nan_mean(by_prevalence[metric]))
    return {"auroc": 0.5, "aupro": 0.5, "scan_auroc": 0.5, "auroc30": 0.15, "aupro30": 0.15}.get(metric, math.nan)


def _values(row: Cells) -> np.ndarray:
    flagged = {f"{row.get('group')}s_flagged": number(row, "flagged")}
    return np.array([flagged[column] if column in flagged else number(row, column) for column in COLUMNS])

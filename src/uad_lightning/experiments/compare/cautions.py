"""What the reader of a comparison must know before trusting it."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from uad_lightning.core.wording import listed
from uad_lightning.experiments.compare.tables import MEASURES, PAIRED_ALPHA, THESIS_ALPHA, Comparison
from uad_lightning.experiments.entries import Entry, Trial
from uad_lightning.metrics.statistics import kruskal_dunn, pairs_needed


def cautions(
    comparison: Comparison, trials: Sequence[Trial], baseline_copies: Sequence[Entry], metric: str
) -> list[str]:
    return [*_gaps(comparison, trials), *_unfairness(comparison, baseline_copies), *_power(comparison, metric)]


def unscored_notes(trials: Sequence[Trial], effect: str) -> Iterator[str]:
    """A note for each method that could not score some scans, which has that `effect`."""
    names: dict[str, set[str]] = {}
    for trial in trials:
        if trial.evaluation and trial.evaluation.unscored:
            names.setdefault(trial.method, set()).update(trial.evaluation.unscored)
    for method, scans in names.items():
        yield f"{method} did not score {listed(scans)}, for the reasons in its unscored.tsv. {effect}"


def _gaps(comparison: Comparison, trials: Sequence[Trial]) -> Iterator[str]:
    if absent := Counter(f"{trial.method} ({trial.status})" for trial in trials if not trial.evaluation):
        names = ", ".join(name if count == 1 else f"{count} × {name}" for name, count in absent.items())
        yield f"{absent.total()} of {len(trials)} runs gave no results, and are not in the tables: {names}."
    yield from unscored_notes(trials, "The patients and lesions among them count as missed.")
    scans = {row.name: {name for one in row.evaluations for name in one.submitted} for row in comparison.entries}
    everyone = set().union(*scans.values())
    if partial := [name for name, own in scans.items() if own != everyone]:
        yield (
            f"A fold is missing from {listed(partial)}, whose means are therefore over other participants. "
            "Paired tests use only those that both rows have."
        )
    if older := [
        row.name for row in comparison.having("auroc") if not all("lesion_f1" in one.columns for one in row.evaluations)
    ]:
        yield (
            f"Evaluations of {listed(older)} are older ones. They lack some metrics, and they took any cluster that "
            "touched a lesion as true, which flatters their precision and false clusters. Evaluate them again."
        )
    labelled = {row.name: all(one.label_rows for one in row.evaluations) for row in comparison.having("auroc")}
    if any(one.label_rows for one in comparison.evaluations) and not all(labelled.values()):
        older = [name for name, has in labelled.items() if not has]
        yield f"Evaluations of {listed(older)} have no label_metrics.tsv. Evaluate them again for the tables by label."


def _unfairness(comparison: Comparison, baseline_copies: Sequence[Entry]) -> Iterator[str]:
    evaluations = comparison.evaluations
    if any(record.split == "val" for one in evaluations for record in one.records.values()):
        yield "These are validation scans, on which the weights were chosen. They are no fair test."
    if len({one.identity.get("false-alarm rates") for one in evaluations}) > 1:
        yield "The runs were evaluated at different false-alarm rates, so the results at the threshold do not compare."
    # Another tool's maps stand in for the channels of a table that has no scans.
    channels = {"+".join(record.channels) for one in evaluations for record in one.records.values()}
    if len(channels := channels - {one.identity.get("maps") for one in evaluations}) > 1:
        yield f"The runs were given different channels: {listed(channels)}."
    for baseline in (row for row in comparison.entries if row.is_baseline):
        shown = comparison.values(baseline, "auroc")
        copies = (copy for copy in baseline_copies if copy.detector == baseline.detector)
        if others := [
            copy.method for copy in copies if (np.abs(comparison.values(copy, "auroc") - shown) > 1e-4).any()
        ]:
            yield (
                f"The {baseline.name} row is that of {baseline.method}. It differs in {listed(others)}, "
                "through other controls, channels or intensity scaling."
            )


def _power(comparison: Comparison, metric: str) -> Iterator[str]:
    title = MEASURES[metric].title
    if tests := [line for line in comparison.paired if line["metric"] == metric]:
        most, needed = max(line["participants"] for line in tests), pairs_needed(len(tests), PAIRED_ALPHA)
        if most < needed:
            fewer = len(tests) > len(comparison.having(metric)) - 1
            yield (
                f"Too few participants: with {most}, no paired test of {title} can be significant, whatever the "
                f"methods do. At {PAIRED_ALPHA:g}, with {len(tests)} test{'s' * (len(tests) > 1)}, that takes {needed}."
                f"{' --reference NAME tests fewer pairs.' if fewer else ''}"
            )
    sizes = [np.count_nonzero(~np.isnan(values)) for values in comparison.having(metric).values()]
    if len(sizes) > 1:
        apart = kruskal_dunn(np.split(np.arange(sum(sizes), dtype=float), np.cumsum(sizes)[:-1]))
        if max(apart.p, apart.dunn.min()) >= THESIS_ALPHA:
            yield (
                f"Too few participants for Kruskal-Wallis and Dunn's tests: rows whose {title} never overlapped would "
                f"not differ at p < {THESIS_ALPHA:g}."
            )

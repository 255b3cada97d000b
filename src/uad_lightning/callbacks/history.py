"""`metrics.csv`."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from uad_lightning.core.tsv import write_tsv


class History(Logger):
    """Keeps the logged values in a CSV file. Lightning's own CSV logger would wipe that file when a run resumes."""

    name = "history"
    version = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: list[dict[str, Any]] = []

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's `config.yaml` holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not self._rows and self.path.exists():
            with self.path.open(encoding="utf-8", newline="") as file:
                earlier = [row for row in csv.DictReader(file) if int(row["step"]) < (step or 0)]
            self._rows = [{name: float(cell) for name, cell in row.items() if cell != "n/a"} for row in earlier]
        if not self._rows or self._rows[-1]["step"] != step:
            self._rows.append({"step": step})
        self._rows[-1].update(metrics)

    @rank_zero_only
    def save(self) -> None:
        if self._rows:
            write_tsv(self.path, [row | {"step": int(row["step"])} for row in self._rows])

    def finalize(self, status: str) -> None:
        self.save()

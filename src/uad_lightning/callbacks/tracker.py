"""The wandb run. It is offline unless asked, and gets no paths, host name, ids or images unless asked."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from uad_lightning.core.progress import log
from uad_lightning.runs.config import Config
from uad_lightning.runs.schema import dump
from uad_lightning.runs.sources import PATH_SETTINGS

if TYPE_CHECKING:
    from wandb import Run as WandbRun

PRIVATE: dict[str, Any] = {
    "host": "anonymous",
    "username": "anonymous",
    "console": "off",
    "silent": True,
    "symlink": False,
    "save_code": False,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Tracker(Logger):
    """One wandb run in `folder`/wandb, on rank zero only. Commands that give the same `run_id` continue it.

    A failure of wandb is a warning: every result is in the local files too.
    """

    name = "wandb"
    version = None

    def __init__(self, config: Config, folder: Path, run_id: str, group: str) -> None:
        self._config, self._folder, self._id, self._group = config, folder, run_id, group
        self._run: WandbRun | None = None
        self._enabled = config.tracker.mode != "disabled"

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The config is sent when the run starts."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # The step is a field, as wandb drops rows whose own step is earlier than one it has seen.
        self._log(lambda _: {**metrics} if step is None else {**metrics, "step": step})

    def log_table(self, key: str, rows: Sequence[Mapping[str, Any]], about_subjects: bool) -> None:
        if self._config.tracker.subject_data or not about_subjects:
            columns = list(dict.fromkeys(column for row in rows for column in row))
            self._log(lambda wandb: {key: wandb.Table(columns, [list(map(row.get, columns)) for row in rows])})

    def log_subject_pictures(self, key: str, pictures: Mapping[str, Path]) -> None:
        if self._config.tracker.subject_data:
            self._log(lambda wandb: {key: [wandb.Image(one, caption=caption) for caption, one in pictures.items()]})

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._run is not None:
            self._guard(partial(self._run.finish, exit_code=int(error is not None)))

    @rank_zero_only
    def _log(self, make_row: Callable[[Any], dict[str, Any]]) -> None:
        def send() -> None:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
            os.environ["WANDB_DATA_DIR"] = str(self._folder.absolute() / "wandb" / "staging")
            import wandb

            self._run = self._run or self._start(wandb)
            self._run.log(make_row(wandb))

        if self._enabled:
            self._guard(send)

    def _start(self, wandb: Any) -> "WandbRun":
        settings, config = self._config.tracker, dump(self._config)
        del config["tracker"]
        for name in PATH_SETTINGS:
            del config["data"][name]
        run = wandb.init(
            mode=settings.mode,
            dir=self._folder,
            id=self._id,
            resume="allow",
            reinit="create_new",
            project=settings.project,
            entity=settings.entity,
            group=settings.group or self._group,
            name=settings.name or f"{self._config.model.kind.__name__}-{self._id}",
            config=config,
            settings=wandb.Settings(**PRIVATE),
        )
        for section in ("train", "val", "gradient_norm"):
            run.define_metric(f"{section}/*", step_metric="step")
        return run

    def _guard(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            self._enabled = False
            log.warning("wandb failed (%s). Results still go to the local files.", error)

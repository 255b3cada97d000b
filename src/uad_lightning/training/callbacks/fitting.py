"""A run folder from a training under the user's own `Trainer`."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from uad_lightning.config import sources
from uad_lightning.config.run import Config, Overrides, resolve_config
from uad_lightning.core.arguments import describe
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.foreign import Foreign
from uad_lightning.data.module import CohortDataModule
from uad_lightning.io.progress import log
from uad_lightning.io.stored import CONFIG, MANIFEST
from uad_lightning.models import Model
from uad_lightning.processes.ranks import is_first_process
from uad_lightning.runs.sharing import exclusive
from uad_lightning.runs.starting import earlier_run, finish_run, start_run
from uad_lightning.runs.weights import Weights, read_checkpoint, state_digest, store_fixed
from uad_lightning.scoring.fitting import cohort_loader, pairing_faults
from uad_lightning.tracking.tracker import Tracker
from uad_lightning.training.callbacks.detection import Detection, worker_of
from uad_lightning.training.callbacks.outputs import CheckOutputs


class FitDetectors(CheckOutputs):
    """When training ends, fits detectors and sets their thresholds. `out` is then a run, as `uad train` makes one.

    It takes the best weights of the trainer's `ModelCheckpoint` if that monitors a value, and else the last ones.
    What would keep it from doing so is refused before training.

    Args:
        out: The run folder, which must be new.
        detector: The main detector: a preset's name, such as `loc`, or a YAML file.
        overrides: Further settings by dotted name, such as `{"detectors.ps": "ps"}`. wandb is off unless they set
            `tracker.mode`.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from uad_lightning.data import SliceDataModule
        >>> from uad_lightning.models import SliceAutoEncoder
        >>> data, fitting = SliceDataModule(subjects="subjects.tsv"), FitDetectors("run", detector="reconstruction")
        >>> trainer = Trainer(max_steps=2, callbacks=[fitting], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(SliceAutoEncoder(data.sample_shape), datamodule=data)
        >>> sorted(path.parent.name for path in fitting.out.glob("detectors/*/manifest.json"))
        ['blind', 'default']
    """

    def __init__(self, out: str | Path, detector: str | Path, overrides: Overrides | None = None) -> None:
        self.out, self.overrides = Path(out), {"detectors.default": str(detector), **(overrides or {})}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            model, data = _ours(trainer, pl_module)
            config = self._config(trainer, model, data)
            self._require_new(config, data)
            raise_faults("FitDetectors", pairing_faults(config.detectors, model, data.records))
            config.postprocess.check(data.grid)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, data = _ours(trainer, pl_module)
        config, model = self._config(trainer, model, data), deepcopy(model).cpu()
        chooser = trainer.checkpoint_callback
        if getattr(chooser, "monitor", None) and (best := getattr(chooser, "best_model_path", None)):
            model.load_state_dict(read_checkpoint(Path(best))["state_dict"])
        with exclusive(self.out):
            self._require_new(config, data)
            trainer.strategy.barrier()
            run = start_run(self.out, config, data.records, data.grid)
            store_fixed(run, model, trainer.global_step)
            # Batch norm's statistics differ between ranks, so all take those that were stored.
            model.load_state_dict(state := read_checkpoint(run.best_checkpoint)["state_dict"])
            weights, run_id = Weights(model.eval().requires_grad_(False), state_digest(state)), run.manifest["id"]
            with cohort_loader(run, run.path) as load, Tracker(run.config, run.path, run_id, run_id) as tracker:
                run.store_reference()
                Detection(run, load, tracker).detect(worker_of(trainer), weights)
            if is_first_process():
                finish_run(run)
        if isinstance(network := config.model.settings.get("network"), Foreign) and not network.settings:
            log.warning(
                "The arguments of your %s are not known. Before a command opens the run, add them under model.network "
                "in %s.",
                *(network.class_path, self.out / CONFIG),
            )

    def _config(self, trainer: Trainer, model: Model, data: CohortDataModule) -> Config:
        """The classes are those of objects that the user has made, so they are trusted."""
        limits = {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}
        tree: dict[str, Any] = {
            "model": {name: value for name, value in describe(model).items() if name != "input_shape"},
            "data": describe(data),
            "seed": data.seed,
            "trainer": {name: limit if limit and limit > 0 else None for name, limit in limits.items()},
            "tracker": {"mode": "disabled"},
        }
        return resolve_config(sources.settle(tree, Path.cwd()), self.overrides, trust=True).for_table(data.records)

    def _require_new(self, config: Config, data: CohortDataModule) -> None:
        if (self.out / MANIFEST).exists() or earlier_run(self.out, config, data.records, trust=False):
            raise UserError(f"{self.out} holds a run with other weights. Give FitDetectors another folder.")


def _ours(trainer: Trainer, model: LightningModule) -> tuple[Model, CohortDataModule]:
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(model, Model) or not isinstance(data, CohortDataModule):
        raise UserError(
            "FitDetectors needs a subclass of uad_lightning.models.Model, and one of the data modules of "
            "uad_lightning.data. Call trainer.fit(model, datamodule=data) with those."
        )
    return model, data

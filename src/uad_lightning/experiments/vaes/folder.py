"""The study folder of `uad compare-vaes`."""

from contextlib import suppress
from pathlib import Path

from uad_lightning.cohort.table import read_table
from uad_lightning.core.errors import UserError
from uad_lightning.experiments.study.cohorts import Scoring
from uad_lightning.experiments.study.folder import CACHE, TABLE, TASKS, StudyFolder
from uad_lightning.experiments.study.plan import PlannedRun
from uad_lightning.io.stored import DETECTOR_FOLDER, EVALUATION_FOLDERS, SUBJECTS
from uad_lightning.runs.store import stored_names
from uad_lightning.scoring.evaluations import Evaluation, is_evaluated


class VaeStudy(StudyFolder):
    """The runs train on the controls alone, so patients can be simulated later without training again."""

    split_table = "controls.tsv"
    remedy_for_change = "Undo the change, delete the run to train it anew, or choose another --out."
    own_names = (TABLE, TASKS, CACHE, "logs")

    def further_table(self) -> Path:
        """The controls, and the patients that were simulated in them."""
        return self.path / SUBJECTS

    def scorings(self, run: PlannedRun) -> list[Scoring]:
        return [Scoring(str(self.further_table()), EVALUATION_FOLDERS["test"])]

    def evaluation(self, key: str) -> Path:
        return self.path / "runs" / key / EVALUATION_FOLDERS["test"]

    def is_finished(self, key: str) -> bool:
        """Whether the run is trained, and each of its detectors has scored every test scan."""
        if not (self.is_trained(key) and is_evaluated(folder := self.evaluation(key))):
            return False
        with suppress(UserError):  # Every scan was refused.
            scored = Evaluation.open(folder).detectors
            wanted = {record.name for record in read_table(self.further_table()) if record.split == "test"}
            return all(wanted <= scored.get(name, {}).keys() for name in stored_names(folder.parent / DETECTOR_FOLDER))
        return False

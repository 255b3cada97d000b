"""Every model class with every detector preset: it finds the lesion, or it is refused before training."""

from functools import cache

import numpy as np
import pytest
from conformance.cases import DETECTORS, MODELS, detector_of, preset_with, settings_for
from conformance.cohorts import CONTRASTS, auroc

from uad_lightning import UserError, train
from uad_lightning.cohort.cache import cached_cohort
from uad_lightning.core.records import ScanRecord
from uad_lightning.detectors import ScanView
from uad_lightning.detectors.blind import Blind
from uad_lightning.detectors.scopes import PerScan, Pooled
from uad_lightning.detectors.whole_scan import ScanScore
from uad_lightning.models.slices import SliceEncoder
from uad_lightning.postprocess import Postprocess
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import launch
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.fitting import valid_detectors
from uad_lightning.scoring.scorer import Mapper

MIN_AUROC = 0.7
LESIONS = [name for name, contrast in CONTRASTS.items() if contrast]
"""One of them must be found, as some detectors look for one sign only."""


class Bench:
    """A trained model, its controls, and one more person with each contrast of lesion."""

    def __init__(self, run, scans, scratch):
        self.model = Weights.load(run, run.best_checkpoint).model.to(launch(run.config.trainer).device)
        self.valid = valid_detectors(self.model)
        self.controls = {s: cached_cohort(run.controls(s), run.reader, run.grid, scratch) for s in ("train", "val")}
        records = [ScanRecord(name, {"T1w": scans / f"{name}_T1w.nii.gz"}) for name in CONTRASTS]
        self.views = {record.name: ScanView(run.reader.scan(record), self.model, 0) for record in records}

    def fit(self, detector):
        """A function from a contrast's name to its map, with the axes of the files."""
        shards = [fit() for fit in detector.shards(self.model, self.controls[detector.fits_on], 0)]
        mapper = Mapper(detector, Postprocess(), lambda: shards)
        return lambda name: mapper.map(self.views[name], ["T1w"], None).T[::-1]


@pytest.fixture(scope="session")
def bench_of(shared, tmp_path_factory):
    @cache
    def make(model):
        preset, changes = preset_with(model)
        run = Run.open(shared.run(preset, changes))
        return Bench(run, shared.table(preset).parent, tmp_path_factory.mktemp("controls"))

    return make


@pytest.fixture(scope="session")
def refusal_of(shared, bench_of, tmp_path_factory):
    """The lines with which `train` refuses a model that is given all its invalid detectors at once."""

    @cache
    def make(model):
        (preset, changes), out = preset_with(model), tmp_path_factory.mktemp("refused") / "run"
        invalid = {f"detectors.my-{name}": name for name in DETECTORS if name not in bench_of(model).valid}
        with pytest.raises(UserError) as raised:
            train(preset, out, shared.table(preset), settings_for(preset, changes) | invalid)
        assert not out.exists()
        return str(raised.value).splitlines()

    return make


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.parametrize("model", MODELS)
def test_a_pair_ranks_a_planted_lesion_or_is_refused_with_the_valid_ones(model, name, bench_of, refusal_of):
    bench, detector = bench_of(model), detector_of(name).build()
    if name not in bench.valid:
        (line,) = [line for line in refusal_of(model) if f"my-{name} needs a " in line]
        assert model in line
        assert line.rpartition(": ")[2].split(", ") == bench.valid
        return
    if isinstance(detector, ScanScore):
        assert detector.score(bench.views["bright"], []) > detector.score(bench.views["healthy"], [])
        return
    map_of = bench.fit(detector)
    healthy = map_of("healthy")
    if isinstance(detector, Blind):
        assert np.array_equal(map_of("bright"), healthy)
        return
    if isinstance(bench.model, SliceEncoder) and isinstance(detector, PerScan | Pooled):
        # These features are so coarse, and mostly say where a cell is, that a lesion's may pass for those of another
        # place. So the map need only change at the lesion, more than elsewhere.
        needed, aurocs = 0.6, (auroc(abs(map_of(name) - healthy)) for name in LESIONS)
    else:
        # The same person without the lesion shows that the map does not just favour that place.
        needed, aurocs = max(MIN_AUROC, auroc(healthy)), (auroc(map_of(name)) for name in LESIONS)
    found = []
    for value in aurocs:
        if value > needed:
            return
        found.append(f"{value:.2f}")
    pytest.fail(f"For the lesions {LESIONS}, the AU ROC is {found}, and none is above {needed:.2f}.")


def test_each_detector_works_with_some_model(bench_of):
    assert {name for model in MODELS for name in bench_of(model).valid} == set(DETECTORS)

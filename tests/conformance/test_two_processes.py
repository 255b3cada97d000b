"""Every preset on two CPU processes and two channels, all in one launch."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conformance import two_processes
from conformance.cases import IN_CI, PRESETS, config_of
from conformance.running import scan_scores
from conformance.two_processes import STEPS, result_file

from uad_lightning.models.fixed import FixedModel
from uad_lightning.runs.folder import Run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
PATIENCE_SECONDS = 500


def launch(shared, folder, presets):
    script = Path(two_processes.__file__)
    paths = os.pathsep.join([str(script.parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    command = [*TORCHRUN, "--nproc-per-node=2", script, shared.folder, folder, *presets]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=environment, stderr=log) as launcher:
        try:
            launcher.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # It then stops its ranks, which a kill would leave behind.
    return launcher.returncode


def check(folder, preset):
    files = [result_file(folder, preset, rank) for rank in (0, 1)]
    assert all(map(Path.exists, files)), f"the launch ended first: {(folder / 'log').read_text()[-500:]}"
    first, second = map(torch.load, files)
    assert not (error := first.get("error") or second.get("error")), error
    config = config_of(preset)
    steps = (
        0 if issubclass(config.model.kind, FixedModel) else STEPS // (1 if config.data.build().splits_batches else 2)
    )
    for drawn in ("batches", "noise"):
        assert len(first[drawn]) == len(second[drawn]) == steps
        assert all(one != other for one, other in zip(first[drawn], second[drawn], strict=True)), f"the same {drawn}"
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    assert Run.open(folder / preset).finished
    found = scan_scores(folder / preset / "evaluation")
    assert {name for name, _ in found} == config_of(preset).detectors.keys()
    assert np.isfinite(list(found.values())).all()


@pytest.mark.parametrize(
    "presets", [pytest.param(sorted(IN_CI), id="families"), pytest.param(PRESETS, id="all", marks=pytest.mark.slow)]
)
def test_the_ranks_train_on_other_batches_and_noise_to_the_same_weights(presets, shared, tmp_path):
    """It is one test, so that no other pytest process sits waiting for the launch."""
    status, faults = launch(shared, tmp_path, presets), []
    for preset in presets:
        try:
            check(tmp_path, preset)
        except AssertionError as error:
            faults.append(f"{preset}: {error}")
    if faults or status:
        pytest.fail("\n\n".join([*faults, f"The launch's status is {status}. See {tmp_path / 'log'}."]), pytrace=False)

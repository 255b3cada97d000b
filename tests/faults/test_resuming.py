"""Every family of models keeps all of its state in its checkpoints, under a limit on steps too."""

import pytest
from mishaps import Command, Kill, contents, needs_fork, succeed
from phantoms import QUICK, flags

pytestmark = [needs_fork, pytest.mark.usefixtures("trained")]

SETTINGS = QUICK | {"trainer.max_steps": 8, "trainer.max_epochs": 3, "data.steps_per_epoch": 3, "data.batch_size": 4}
PRESETS = [
    *("vsae-coords", "vqvae-patch", "slice-ae", "skip-ae", "vqvae-transformer", "recommended"),
    *(f"vae3d/{name}" for name in ("vamp", "vqvae", "iaf", "factor-vae", "vaegan")),
]


@pytest.mark.parametrize("preset", ["jeanzad", *(pytest.param(name, marks=pytest.mark.slow) for name in PRESETS)])
def test_a_run_that_is_killed_in_each_epoch_equals_one_that_is_not(preset, table, tmp_path):
    words = ["train", "--config", preset, "--data.subjects", table, *flags(SETTINGS), "--out"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    succeed([*words, whole])
    for _ in range(2):
        kill = Kill(killed)
        kill.moment = lambda _, notes=kill.notes: "os.rename /checkpoints/last.ckpt" in notes
        assert Command([*words, killed], kill).end().status == Kill.status
    assert "Resuming from step 6." in succeed([*words, killed]).output
    whole, killed = contents(whole), contents(killed)
    # These two hold the run's id.
    assert {name for name in whole | killed if whole[name] != killed[name]} == {"run.json", "validation/results.json"}

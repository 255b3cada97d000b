"""Two epochs of 20 batches, on two CPU processes."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from training import two_ranks


@pytest.fixture(scope="module")
def ranks(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    two_ranks.watched(table, folder / "moved", stop_at=23)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, two_ranks.__file__, table, folder], env=environment, check=True, timeout=600)
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.fixture
def seen(ranks):
    return ranks[0]


def test_two_ranks_take_half_the_steps_but_max_steps_counts_steps(seen):
    assert seen["whole"]["progress"] == [step / 20 for step in range(21)]
    assert seen["max_steps"]["progress"] == [step / 12 for step in range(13)]


def test_cpu_processes_split_the_batches_of_one_and_take_its_steps(ranks, table, tmp_path):
    alone, (first, second) = two_ranks.watched(table, tmp_path, two_ranks.SPLIT), (one["split"] for one in ranks)
    assert first["progress"] == alone["progress"] == [step / 6 for step in range(7)]
    halves = zip(first["batches"][:-1], second["batches"][:-1], strict=True)
    torch.testing.assert_close(list(map(torch.cat, halves)), alone["batches"][:-1], atol=0, rtol=0)
    assert float((first["weights"][1] - first["weights"][0]).abs().median()) == pytest.approx(3e-3, rel=0.01)


def test_the_ranks_keep_the_same_weights_and_progress(ranks):
    for name, first in ranks[0].items():
        assert first["progress"] == ranks[1][name]["progress"], name
        torch.testing.assert_close(first["weights"], ranks[1][name]["weights"], atol=0, rtol=0)


def test_gradients_are_averaged_as_by_torchs_own_ddp(seen):
    torch.testing.assert_close(seen["whole"]["weights"][-1], seen["ddp"]["weights"][-1], atol=0, rtol=0)


def test_a_replayable_model_keeps_its_cuda_graph_unless_ddp_wraps_it(seen):
    assert (seen["whole"]["replays_on_a_gpu"], seen["ddp"]["replays_on_a_gpu"]) == (True, False)


def test_a_step_grows_with_the_root_of_the_ranks(seen):
    """Adam's first step moves each weight by the learning rate."""
    before, after = seen["whole"]["weights"][:2]
    assert float((after - before).abs().median()) == pytest.approx(3e-3 * 2**0.5, rel=0.01)


def test_most_steps_wait_for_no_broadcast(seen):
    """The clock is read after the first step, and the tenth ends an epoch."""
    waiting = np.flatnonzero(np.diff(seen["whole"]["broadcasts"])) + 1
    assert set(waiting) <= {1, 10, 20}


def test_two_ranks_resume_exactly(seen):
    assert (len(seen["stopped"]["weights"]), seen["resumed"]["progress"][0]) == (13, 0.5)
    torch.testing.assert_close(seen["resumed"]["weights"], seen["whole"]["weights"][10:], atol=0, rtol=0)


def test_a_run_from_one_device_keeps_its_place_in_the_schedule_on_two(seen):
    assert seen["moved"]["progress"] == [step / 20 for step in range(10, 21)]


def test_the_first_ranks_clock_ends_training_and_drives_the_schedule(seen):
    assert seen["timed"]["progress"] == pytest.approx([step / 6 for step in range(7)])

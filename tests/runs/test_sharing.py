import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from uad_lightning import UserError
from uad_lightning.processes.threads import torch_threads
from uad_lightning.runs.sharing import Job, Worker, exclusive, share


def test_workers_run_side_by_side_and_each_job_runs_once(tmp_path):
    ran, all_busy = [], threading.Barrier(3, timeout=30)

    def work(rank):
        def run(index):
            if index < 3:
                all_busy.wait()
            ran.append(index)

        jobs = [Job(lambda i=i: i in ran, lambda i=i: run(i)) for i in range(20)]
        share(jobs, tmp_path, Worker(rank, 3), "jobs")
        return len(ran)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [20, 20, 20]
    assert sorted(ran) == list(range(20))


def test_an_absent_workers_share_is_taken_over(tmp_path):
    ran = [2]
    share([Job(lambda i=i: i in ran, lambda i=i: ran.append(i)) for i in range(5)], tmp_path, Worker(1, 2), "jobs")
    assert sorted(ran) == [0, 1, 2, 3, 4]


def test_a_second_command_on_one_folder_is_refused(tmp_path):
    with exclusive(tmp_path), pytest.raises(UserError, match="Another command"), exclusive(tmp_path):
        pass


def test_jobs_side_by_side_each_run_once(tmp_path):
    ran, both = [], threading.Barrier(2, timeout=60)
    jobs = [Job(lambda i=i: i in ran, lambda i=i: (both.wait(), ran.append(i))) for i in range(4)]
    with torch_threads(2):
        share(jobs, tmp_path, Worker(), "jobs", at_once=2)
    assert sorted(ran) == [0, 1, 2, 3]

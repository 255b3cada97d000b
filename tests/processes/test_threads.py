import threading
import time

import numpy as np
import pytest

from uad_lightning.cohort.checks import as_fault_of
from uad_lightning.core.geometry import Grid
from uad_lightning.processes.threads import thread_map, torch_threads
from uad_lightning.registration.sampling import Image


def test_an_interruption_ends_the_registrations_on_other_threads():
    image, both = Image(np.ones((4, 4, 4), np.float32), Grid((4, 4, 4), np.eye(4))), threading.Barrier(2, timeout=60)
    events = []

    def work(interrupts):
        both.wait()
        if interrupts:
            raise KeyboardInterrupt
        try:
            with as_fault_of("scan"):
                for _ in range(3000):
                    image.sample(image.grid)
                    time.sleep(0.01)
            events.append("finished")
        except Exception:
            events.append("blamed on the scan")
        finally:
            events.append("cleaned up")

    with torch_threads(2), pytest.raises(KeyboardInterrupt):
        list(thread_map(work, [True, False]))
    assert events == ["cleaned up"]
    assert image.sample(image.grid).all()

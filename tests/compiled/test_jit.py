"""Compiled functions work wherever the package is installed."""

import runpy

SOURCE = """
from uad_lightning.compiled.jit import compiled

@compiled
def double(x):
    return 2 * x
"""


def test_no_writable_cache_folder_is_needed(tmp_path, monkeypatch):
    blocker = tmp_path / "__pycache__"
    blocker.touch()  # a file in a folder's place stops even root
    monkeypatch.setenv("HOME", str(blocker))
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocker))
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "module.py").write_text(SOURCE)
    double = runpy.run_path(str(tmp_path / "module.py"))["double"]
    assert double(21) == 42
    assert double.stats.cache_path is None

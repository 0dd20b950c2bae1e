import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fieldwise

CALLEE = """
from fieldwise.core.jit import inline

@inline
def bonus():
    return {bonus}
"""
CALLER = """
import logging, sys
import numpy as np
from fieldwise.callee import bonus
from fieldwise.core.jit import kernel
from fieldwise.core.jit.vector import load, reduce_sum

@kernel
def add_up(values):
    return reduce_sum(load(values, 0, 4)) + bonus()

logging.basicConfig(level=logging.INFO)
print(add_up(np.arange(8)[: int(sys.argv[1])]))
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the core layer, with a kernel whose callee is in another file."""
    directory = tmp_path / "fieldwise"
    shutil.copytree(Path(fieldwise.__file__).parent / "core", directory / "core")
    (directory / "__init__.py").touch()
    (directory / "callee.py").write_text(CALLEE.format(bonus=10))
    (directory / "caller.py").write_text(CALLER)
    return directory


def run(package, size=4, **environment):
    settings = {"NUMBA_CACHE_DIR": str(package.parent / "cache"), "NUMBA_BOUNDSCHECK": "0"}
    return subprocess.run(
        [sys.executable, "-B", "-m", "fieldwise.caller", str(size)],
        cwd=package.parent,
        env=os.environ | settings | environment,
        capture_output=True,
        text=True,
    )


def test_cache_hits_until_a_callee_or_the_stored_file_changes(package):
    def get_outcome():
        finished = run(package)
        return finished.stdout.strip(), "compiling" in finished.stderr

    assert get_outcome() == ("16", True)
    assert get_outcome() == ("16", False)
    (package / "callee.py").write_text(CALLEE.format(bonus=20))
    assert get_outcome() == ("26", True)
    for stored in (package.parent / "cache" / "fieldwise").iterdir():
        stored.write_bytes(stored.read_bytes()[:-100])
    assert get_outcome() == ("26", True)


def test_kernels_run_with_no_writable_cache(package):
    assert run(package, NUMBA_CACHE_DIR=str(package / "callee.py" / "cache")).stdout == "16\n"


def test_checked_build_is_cached_apart_and_catches_an_overrun(package):
    assert run(package, size=3).returncode == 0
    assert "IndexError" in run(package, size=3, NUMBA_BOUNDSCHECK="1").stderr


def test_processes_that_start_together_share_a_cold_cache(package):
    with ThreadPoolExecutor(4) as pool:
        assert [process.stdout for process in pool.map(run, [package] * 4)] == ["16\n"] * 4
    assert len(list((package.parent / "cache" / "fieldwise").iterdir())) == 1
    assert "compiling" not in run(package).stderr

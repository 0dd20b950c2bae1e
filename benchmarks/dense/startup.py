"""The time of a whole ``fieldwise refine`` process, against a pydensecrf script."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.dense.cases import STANDARD
from benchmarks.measure import measure_best_times
from benchmarks.tables import benchmark, print_header, print_row

PEER_SCRIPT = Path(__file__).parents[1] / "baselines" / "pydensecrf_script.py"
REFINE = "-m fieldwise refine photo.jpg --logits logits.npy -o labels.png --force"


@benchmark
def time_startup(rounds):
    """One image through the command line, with an empty kernel cache and with a warm one."""
    case = STANDARD[0]
    with tempfile.TemporaryDirectory() as directory:
        Image.fromarray(case.image()).save(Path(directory, "photo.jpg"))
        np.save(Path(directory, "logits.npy"), np.moveaxis(case.logits(), -1, 0).copy())
        # An installed package has cached bytecode, whatever this environment's settings are.
        caches = {"NUMBA_CACHE_DIR": directory, "PYTHONPYCACHEPREFIX": directory}
        options = {"cwd": directory, "env": os.environ | caches | {"PYTHONDONTWRITEBYTECODE": ""}}

        def run_python(*arguments):
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, **options)

        commands = {
            "pydensecrf script": (PEER_SCRIPT, "photo.jpg", "logits.npy", "peer.png"),
            "`fieldwise refine --parameters pydensecrf`": (
                *REFINE.split(),
                "--parameters=pydensecrf",
            ),
            "`fieldwise refine`": REFINE.split(),
        }
        calls = [partial(run_python, *arguments) for arguments in commands.values()]
        (first_time,), _ = measure_best_times(calls[-1:], 1)
        times, _ = measure_best_times(calls, 1 + rounds)
    print_header("Process, 500×375, 21 labels", "Seconds")
    for name, time in zip(commands, times, strict=True):
        print_row(name, f"{time:.2f}")
    print_row("`fieldwise refine`, first run on a machine", f"{first_time:.1f}")

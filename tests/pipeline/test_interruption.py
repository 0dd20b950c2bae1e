"""Processes that are killed in mid-run, and a cluster that starts on the loopback interface."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tifffile
from distributed import Client
from PIL import Image

import fieldwise as fw
from fieldwise.distributed import executors as workers
from tests.support.blobs import create_labeled_image

N_IMAGES, N_TILES = 40, 36
# Each job's arguments, and the files that it writes as it progresses.
JOBS = {
    "directory": ("images --logits scores -o {0}/labels --marginals {0}/q", "labels/[!.]*"),
    "tiles": (
        "big.tif --logits big.npy --tile 40 -o {0}/labels.tif --marginals {0}/q.nii.gz",
        ".*/labels-*",
    ),
}
LOOPBACK = "--host 127.0.0.1 --dashboard-address 127.0.0.1:0 --no-dashboard"


@contextmanager
def start_process(module, line, directory):
    with (directory / "log").open("ab") as log:
        command = [sys.executable, "-m", module, *line.split()]
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield the address of a scheduler with one worker, and a function that adds a worker."""
    directory = tmp_path_factory.mktemp("cluster")
    file = directory / "scheduler.json"
    with ExitStack() as stack:
        line = f"scheduler --port 0 --scheduler-file {file.name} {LOOPBACK}"
        scheduler = stack.enter_context(start_process("dask", line, directory))
        wait_until(lambda: file.exists() and file.read_text().endswith("}"), scheduler)
        address = json.loads(file.read_text())["address"]

        def count_registrations():
            return (directory / "log").read_text().count("Registered to")

        def add_worker():
            before = count_registrations()
            line = f"worker {address} --nthreads 1 --no-nanny --local-directory . {LOOPBACK}"
            worker = stack.enter_context(start_process("dask", line, directory))
            wait_until(lambda: count_registrations() > before, worker)
            return worker

        add_worker()
        yield address, add_worker


@pytest.fixture(params=JOBS)
def job(request, run, tmp_path):
    """Return a command line, a function that counts its finished parts, and the expected files."""
    # Many iterations leave time to kill a process in mid-run.
    fw.Parameters([fw.Smoothness(1, 2), fw.Appearance(3, 13, 3)], max_iter=150).save("slow.json")
    for name in ("images", "scores", "expected", "out"):
        Path(name).mkdir()
    for seed in range(N_IMAGES):
        image, _, logits = create_labeled_image(seed, 4)
        image, logits = np.tile(image, (2, 2, 1)), np.tile(logits, (2, 2, 1))
        Image.fromarray(image).save(f"images/{seed}.png")
        np.save(f"scores/{seed}.npy", logits)
    tifffile.imwrite(
        "big.tif", np.tile(image, (4, 3, 1))[:240].astype(np.uint16), photometric="rgb"
    )
    np.save("big.npy", np.tile(logits, (4, 3, 1))[:240])
    arguments, pattern = JOBS[request.param]
    line = f"refine {arguments} --parameters slow.json"
    run(line.format("expected"))
    return line.format("out"), lambda: len(list(Path("out").glob(pattern))), read_tree("expected")


def read_tree(directory):
    """Return the bytes of every file, including hidden ones, and None for each directory."""
    paths = Path(directory).rglob("*")
    return {p.relative_to(directory): p.read_bytes() if p.is_file() else None for p in paths}


def test_killed_worker_does_not_change_outputs(job, cluster, tmp_path):
    (line, count_finished, expected), (address, add_worker) = job, cluster
    worker = add_worker()
    with start_process("fieldwise", f"{line} --scheduler {address}", tmp_path) as command:
        wait_until(lambda: count_finished() >= 4, command)
        worker.kill()
        assert count_finished() < N_TILES
        assert command.wait(120) == 0, Path("log").read_text()
    assert read_tree("out") == expected


@pytest.mark.parametrize("location", ["local", "cluster"])
def test_rerun_finishes_killed_command(run, job, cluster, tmp_path, location):
    line, count_finished, expected = job
    line += f" --scheduler {cluster[0]}" if location == "cluster" else " --threads 2"
    with start_process("fieldwise", line, tmp_path) as command:
        wait_until(lambda: count_finished() >= 4, command)
    visible = {
        path: Path("out", path).read_bytes() for path in expected if Path("out", path).is_file()
    }
    assert visible.items() < expected.items()
    assert count_finished() < N_TILES
    assert "from an earlier run" in run(line).stdout
    assert read_tree("out") == expected


@pytest.mark.parametrize("job", ["tiles"], indirect=True)
def test_tiles_of_changed_inputs_are_not_reused(run, job, tmp_path):
    line, count_finished, expected = job
    logits = np.load("big.npy")
    np.save("big.npy", -logits)
    with start_process("fieldwise", line, tmp_path) as command:
        wait_until(count_finished, command)
    np.save("big.npy", logits)
    assert "earlier run" not in run(line).stdout
    assert read_tree("out") == expected


def test_persisted_dask_arrays_give_identical_results_on_cluster(cluster):
    image, _, logits = create_labeled_image(0, 4)
    parameters = fw.Parameters([fw.Smoothness(1, 2), fw.Appearance(1, 13, 3)], intensity_range=255)
    arrays = [da.from_array(array, 16) for array in (image, logits)]
    local = fw.refine(arrays[0], logits=arrays[1], parameters=parameters).marginals.compute()
    with Client(cluster[0], set_as_default=False) as client:
        persisted = client.persist(arrays[0] + 0)
        remote = client.compute(
            fw.refine(persisted, logits=arrays[1], parameters=parameters).marginals
        )
        np.testing.assert_array_equal(remote.result(120), local)


def test_unreachable_scheduler_is_reported(run_rejected, monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    np.save("a.npy", np.zeros((4, 4)))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert address in run_rejected(
            f"refine a.npy --logits a.npy -o b.npy --scheduler {address}"
        )

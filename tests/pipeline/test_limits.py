"""Files that are too large are rejected from their headers, before their values are read."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import fieldwise as fw
from fieldwise.core import memory


@pytest.fixture(autouse=True)
def limit_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 2**30)


def create_empty_array(path, shape, chunk_size=1000):
    zarr.create_array(path, shape=shape, chunks=(chunk_size,) * len(shape), dtype="u1")
    return path


@pytest.mark.parametrize(
    ("size", "chunk_size", "options", "message"),
    [
        (10**9, 1000, {}, "the limit is 1,000,000,000,000"),
        (50_000, 1000, {"tile": 50_000}, "Refining image.zarr at once"),
        (50_000, 1000, {"output": "out.png"}, "the limit of a PNG"),
        (40_000, 1000, {"output": "out.png"}, "Encoding labels as a PNG"),
        (50_000, 50_000, {}, "Decoding one block of image.zarr"),
    ],
)
def test_refine_file_rejects_a_huge_image(size, chunk_size, options, message):
    image = create_empty_array("image.zarr", (size, size), chunk_size)
    np.save("logits.npy", np.zeros((100, 100, 2)))
    with pytest.raises(fw.TooLargeError, match=message):
        fw.refine_file(image, logits="logits.npy", label_axis=2, **{"output": "out.npy"} | options)
    assert sorted(path.name for path in Path().iterdir()) == ["image.zarr", "logits.npy"]


def test_huge_labels_are_rejected_before_they_are_scanned():
    for name in ("images", "truths", "labels"):
        create_empty_array(f"{name}/a.zarr", (10**7, 10**7))
    with pytest.raises(fw.TooLargeError, match="Samples are not tiled"):
        fw.SampleDirectory("images", "truths", labels="labels")
    (error,) = fw.refine_directory("images", labels="labels", output="out").failed.values()
    assert isinstance(error, fw.TooLargeError)

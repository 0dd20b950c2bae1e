"""``refine`` on a whole batch at once, against Numba's results for one image at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fieldwise as fw
from fieldwise.dense import batch
from tests.support.accelerator import DEVICE, DEVICE_BACKENDS
from tests.support.layer_runs import create_parameters, create_varied_batch

LOGITS, IMAGES, _ = (tensor.numpy() for tensor in create_varied_batch(24, 30))
PROBABILITIES = torch.from_numpy(LOGITS).softmax(1).numpy()
FIRST = {"image": IMAGES, "batch_axis": 0, "channel_axis": 1}
BATCHED_CASES = {
    "estimated": FIRST | {"logits": LOGITS, "spacing": (1, 1.5)},
    "explicit": FIRST | {"energies": -LOGITS, "parameters": create_parameters()},
    "coarse": FIRST | {"logits": LOGITS[..., ::3, ::3], "label_axis": 1},
    "background": FIRST | {"probabilities": PROBABILITIES[:, 1:], "background": 0.3},
    "single map": {"image": IMAGES[:, 0], "probabilities": PROBABILITIES[:, 0], "batch_axis": 0},
    "last axis": {
        "image": IMAGES.transpose(2, 3, 1, 0),
        "logits": LOGITS.transpose(1, 2, 3, 0),
        "batch_axis": -1,
    },
}
SEPARATE_CASES = {
    "mask": FIRST | {"logits": LOGITS, "mask": IMAGES[:, 0] > -1},
    "labels": FIRST | {"labels": LOGITS.argmax(1)},
    "tol": FIRST | {"logits": LOGITS, "parameters": replace(create_parameters(), tol=0.3)},
}
pytestmark = pytest.mark.parametrize("backend", DEVICE_BACKENDS)


@pytest.fixture
def part_sizes(monkeypatch):
    """The number of images in each part that was refined as one problem."""
    sizes, refine_together = [], batch._refine_together

    def record_size(inputs, *arguments):
        result = refine_together(inputs, *arguments)
        sizes.append(len(inputs.image))
        return result

    monkeypatch.setattr(batch, "_refine_together", record_size)
    return sizes


def assert_matches_numba(arguments, backend):
    actual, expected = (
        fw.refine(**arguments, backend=backend, device=DEVICE),
        fw.refine(**arguments),
    )
    np.testing.assert_allclose(actual.marginals, expected.marginals, rtol=0, atol=1e-4)
    assert (actual.labels.shape, actual.labels.dtype) == (expected.labels.shape, np.int32)
    assert np.mean(actual.labels == expected.labels) > 0.999
    repeated = fw.refine(**arguments | {"parameters": actual.parameters})
    np.testing.assert_allclose(repeated.marginals, actual.marginals, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [*BATCHED_CASES, *SEPARATE_CASES])
def test_batch_matches_numba(name, backend, part_sizes):
    assert_matches_numba((BATCHED_CASES | SEPARATE_CASES)[name], backend)
    assert part_sizes == ([5] if name in BATCHED_CASES else [])


def test_large_batch_is_sent_in_parts(backend, part_sizes, monkeypatch):
    monkeypatch.setattr(batch, "_MAX_HOST_SCORES", 2 * 8 * 24 * 30)
    assert_matches_numba(BATCHED_CASES["estimated"], backend)
    assert sorted(part_sizes) == [1, 2, 2]


def test_batch_error_names_pixel_of_one_image(backend):
    logits = LOGITS.copy()
    logits[3, 1, 7, 9] = np.nan
    with pytest.raises(fw.FieldwiseError, match=r"\(7, 9\)"):
        fw.refine(**FIRST, logits=logits, backend=backend, device=DEVICE)

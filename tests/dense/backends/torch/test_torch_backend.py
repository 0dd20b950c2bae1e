"""The torch back end and, on a GPU, the Triton one. The other dense tests use both too."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fieldwise as fw
from fieldwise.dense.backends import select_backend
from fieldwise.dense.backends.torch import sorted_lattice, stepper
from fieldwise.torch.inference import Inference
from tests.support.accelerator import DEVICE, DEVICE_BACKENDS
from tests.support.blobs import create_labeled_image
from tests.support.layer_runs import (
    COSTS,
    assert_backends_agree,
    create_batch,
    create_parameters,
    create_varied_batch,
    run_layer,
)

UPDATES = ["concave", "cccp", "parallel"]
on_each_backend = pytest.mark.parametrize("backend", DEVICE_BACKENDS)


@on_each_backend
@pytest.mark.parametrize("compatibility", [2, [1, 2, 0.5, 3], COSTS])
@pytest.mark.parametrize("normalization", ["symmetric", "none", "after", "before"])
@pytest.mark.parametrize("update", UPDATES)
def test_batch_and_gradients_match_numba(update, normalization, compatibility, backend):
    parameters = create_parameters(update, compatibility, normalization)
    assert_backends_agree(backend, "numba", parameters, *create_batch(3, 14, 19))


@on_each_backend
def test_volumes_with_transform_match_numba(backend):
    transform = np.eye(6)[:5] + np.random.default_rng(0).normal(size=(5, 6)) / 5
    parameters = replace(create_parameters(), terms=[fw.Appearance(3, 50, 2, transform=transform)])
    assert_backends_agree(backend, "numba", parameters, *create_batch(2, 5, 6, 7))


@on_each_backend
@pytest.mark.parametrize("image_grad", [False, True])
@pytest.mark.parametrize(
    ("pixels", "n_channels"), [((30, 41), 3), ((12, 13, 14), 1), ((20, 24), 18)]
)
def test_estimated_batch_and_gradients_match_numba(pixels, n_channels, image_grad, backend):
    tensors = create_varied_batch(*pixels, n_channels=n_channels)
    parameters = fw.Parameters.automatic()
    assert_backends_agree(backend, "numba", parameters, *tensors, image_grad=image_grad)


@on_each_backend
def test_coarse_logits_and_gradients_match_numba(backend):
    logits, images, weights = create_batch(2, 15, 20)
    assert_backends_agree(
        backend, "numba", create_parameters(), logits[..., ::5, ::5], images, weights
    )


@on_each_backend
@pytest.mark.parametrize("intensity_range", [255, None])
def test_batch_may_mix_constant_and_varying_alpha_channels(intensity_range, backend):
    logits, images, weights = create_batch(4, 9, 11, n_channels=4)
    images[[1, 3], -1] = 1
    parameters = replace(create_parameters(), intensity_range=intensity_range)
    assert_backends_agree(backend, "numba", parameters, logits, 20 * images, weights)


@on_each_backend
@pytest.mark.parametrize("dimensions", [1, 8, 16])
def test_multiword_keys_give_same_lattice(dimensions, backend):
    rng = np.random.default_rng(dimensions)
    features = rng.normal(size=(300, dimensions)) / 2 + 1e7 * rng.integers(2, size=(300, 1))
    crf = fw.DenseCRF(rng.normal(size=(300, 4)), [fw.Gaussian(features, 3)])
    actual = fw.mean_field(crf, update="parallel", backend=backend, device=DEVICE)
    expected = fw.mean_field(crf, update="parallel")
    np.testing.assert_allclose(actual.marginals, expected.marginals, atol=1e-4)


@on_each_backend
def test_fit_matches_numba(backend):
    samples = [
        fw.Sample(image, truth, logits=logits)
        for image, truth, logits in (create_labeled_image(seed, 4) for seed in range(3))
    ]
    actual = fw.fit(samples, max_iter=4, backend=backend, device=DEVICE)
    expected = fw.fit(samples, max_iter=4)
    np.testing.assert_allclose(actual.losses, expected.losses, atol=1e-3)


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensor_inputs_give_tensor_results(backend, dtype):
    (logits,), (image,), _ = create_batch(1, 9, 11)
    logits = logits.to(dtype).requires_grad_()
    with torch.autocast("cpu"):
        actual = fw.refine(image, logits=logits, channel_axis=0, backend=backend)
    expected = fw.refine(image.numpy(), logits=logits.detach().float().numpy(), channel_axis=0)
    torch.testing.assert_close(actual.marginals, torch.from_numpy(expected.marginals))
    torch.testing.assert_close(actual.labels, torch.from_numpy(expected.labels).long())
    result = fw.mean_field(fw.DenseCRF(logits), backend=backend)
    torch.testing.assert_close(result.marginals, (-logits.float()).softmax(-1))


class OperationLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.operations.append(operation)
        return operation(*arguments, **options or {})

    def count_synchronizations(self):
        """Count the operations that read a value, upload one, or have a data-dependent shape."""
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        return sum(
            bool(tags & set(operation.tags)) or "lift_fresh" in operation.__name__
            for operation in self.operations
        )


def log_operations(parameters, *shape):
    """Log a forward and a backward pass, below the custom operator that would hide them."""
    logits, images, weights = (tensor.to(DEVICE) for tensor in create_batch(*shape))
    backend = select_backend(logits.device, "torch", None, 1).backend
    options = {"spacing": 1, "filter": "lattice", "feature_grad_terms": {0, 1}, "image_grad": True}
    with OperationLog() as log:
        inference = Inference(logits, images, parameters, backend, record=True, **options)
        inference.backward(weights, logits, images, parameter_grads=True)
    return log


@pytest.mark.parametrize("update", UPDATES)
def test_operation_count_is_independent_of_pixels_and_batch_size(update):
    parameters = create_parameters(update, COSTS)
    small, large = (log_operations(parameters, *shape) for shape in [(2, 6, 7), (5, 95, 90)])
    assert len(small.operations) == len(large.operations) > 100


@pytest.mark.parametrize("update", UPDATES)
def test_iterations_do_not_synchronize(update, monkeypatch):
    downloads, counts, to_numpy = [], [], torch.Tensor.numpy
    monkeypatch.setattr(
        torch.Tensor, "numpy", lambda x, **k: downloads.append(x) or to_numpy(x, **k)
    )
    for max_iter in (2, 5):
        downloads.clear()
        log = log_operations(create_parameters(update, COSTS, max_iter=max_iter), 2, 6, 7)
        counts.append((log.count_synchronizations(), len(downloads)))
    assert counts[0] == counts[1]
    assert all(counts[0])


@on_each_backend
def test_results_repeat_under_deterministic_algorithms(backend):
    arguments = create_parameters("cccp", COSTS), backend, *create_batch(2, 30, 31)
    expected = run_layer(*arguments)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(run_layer(*arguments), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_interfaces_work_on_simulated_accelerator():
    script = Path(__file__).parents[3] / "support" / "foreign_device.py"
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"device": "gpu"}, "'gpu' is not available"),
        ({"device": "meta"}, "'meta' is not available"),
        ({"device": "cuda", "backend": "numba"}, "backend='numba' runs on the CPU"),
        ({"backend": "jax"}, "backend must be one of"),
    ],
)
def test_refine_rejects_unavailable_device(options, message):
    with pytest.raises(fw.FieldwiseError, match=message):
        fw.refine(np.eye(3), logits=np.eye(3), **options)


@pytest.mark.parametrize(
    "stage", [(sorted_lattice, "locate_simplices"), (stepper, "compute_softmax_vjp")]
)
def test_device_memory_error_names_remedies(stage, monkeypatch):
    def raise_memory_error(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    monkeypatch.setattr(*stage, raise_memory_error)
    with pytest.raises(fw.FieldwiseError, match=r"out of memory\. Use a smaller batch") as caught:
        run_layer(create_parameters(), "torch", *create_batch(1, 4, 5))
    assert isinstance(caught.value, torch.OutOfMemoryError)

"""The Triton kernels against the torch back end: on a GPU, or else in Triton's interpreter.

The interpreter runs programs one at a time, so only the tests that need a GPU can find a race.
"""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fieldwise as fw
from fieldwise.dense.backends import select_backend
from fieldwise.dense.model.operations import ArrayOperations, BandedMatrix
from fieldwise.dense.model.terms import bind_terms
from tests.support.accelerator import DEVICE, HAS_GPU
from tests.support.layer_runs import (
    COSTS,
    assert_backends_agree,
    create_batch,
    create_parameters,
    create_varied_batch,
    run_layer,
)

triton = pytest.importorskip("triton")
hash_table = pytest.importorskip("fieldwise.dense.backends.triton.hash_table")
# The interpreter computes masked-out lanes too, with NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def accelerate_interpreter(monkeypatch):
    """Replace the interpreter's sorting network, which takes a second a call, with NumPy's sort."""
    if not HAS_GPU:
        from triton.runtime.interpreter import TensorHandle

        def sort_block(block):
            handle = TensorHandle(np.sort(block.handle.data), block.handle.dtype)
            return triton.language.tensor(handle, block.type)

        monkeypatch.setattr(triton.language, "sort", sort_block)


def assert_refine_matches_torch(image, **arguments):
    actual, expected = (
        fw.refine(image, **arguments, backend=name, device=DEVICE) for name in ("triton", "torch")
    )
    np.testing.assert_allclose(actual.marginals, expected.marginals, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(actual.labels, actual.marginals.argmax(-1))
    assert actual.n_iter == expected.n_iter


def test_fused_step_and_gradients_match_torch():
    terms = [
        fw.Smoothness(1.5, COSTS / 2),
        fw.Appearance(7, 40, [1, 2, 0, 3], normalization="after"),
    ]
    parameters = replace(create_parameters(max_iter=2), terms=terms, unary_scale=0.8)
    assert_backends_agree("triton", "torch", parameters, *create_batch(1, 9, 13, n_channels=1))


def test_unfused_update_and_gradients_match_torch():
    terms = [fw.Appearance(3, 40, 0.3, normalization="none", transform=[[1, 0.5]])]
    parameters = replace(create_parameters("cccp", max_iter=1), terms=terms)
    assert_backends_agree(
        "triton", "torch", parameters, *create_batch(2, 40, n_channels=1, n_labels=3)
    )


def test_estimated_batch_matches_torch():
    logits, images, _ = (
        tensor[:2].movedim(1, -1).numpy() for tensor in create_varied_batch(14, 16)
    )
    parameters = replace(fw.Parameters.automatic(), terms=[fw.Appearance(1.4, 0.3, 5)], max_iter=1)
    assert_refine_matches_torch(images[..., :1], logits=logits, batch_axis=0, parameters=parameters)


def test_masked_tile_and_forbidden_labels_match_torch():
    energies = np.random.default_rng(0).normal(size=(300, 35)).astype(np.float32)
    energies[::3, 5] = np.inf
    mask = (np.arange(300) > 260) & (np.arange(300) % 7 > 0)
    parameters = fw.Parameters([fw.Smoothness(2, 3)], max_iter=3, tol=0.9)
    assert_refine_matches_torch(np.zeros(300), energies=energies, mask=mask, parameters=parameters)


@pytest.mark.parametrize("name", ["logits", "probabilities"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_score_kernel_matches_torch(name, dtype):
    scores = torch.rand(5, 6, 7, generator=torch.Generator().manual_seed(0)).softmax(0)
    if name == "logits":
        scores[0, 0, :2], scores[1:3, 0, 1:3] = torch.inf, -torch.inf
    scores[:, 2, 3] = 0.2
    scores[2, 2, 3] = torch.nan
    arguments = {name: scores.to(DEVICE, dtype), "parameters": fw.Parameters([], unary_bias=0.5)}
    mask = np.arange(42).reshape(6, 7) != 17
    actual, expected = (
        fw.refine(np.zeros((6, 7)), **arguments, mask=mask, backend=backend).marginals
        for backend in ("triton", "torch")
    )
    torch.testing.assert_close(actual, expected)
    with pytest.raises(fw.FieldwiseError, match=r"\(2, 3\)"):
        fw.refine(np.zeros((6, 7)), **arguments, backend="triton")


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_banded_product_matches_numpy(axis, backend):
    rng = np.random.default_rng(axis)
    values = rng.normal(size=(5, 9, 40)).astype(np.float32)
    matrix = BandedMatrix(np.sort(rng.integers(5, size=(7, 3))), rng.normal(size=(7, 3)))
    product = ArrayOperations().multiply_axis(values, matrix, axis)
    values, addend = (torch.tensor(array.copy(), device=DEVICE) for array in (values, product))
    operations = select_backend(values.device, backend, None, 1).backend.operations
    operations.multiply_axis(values, matrix, axis, addend=addend, addend_scale=2, out=addend)
    np.testing.assert_allclose(addend.cpu(), 3 * product, atol=1e-5)


def test_full_hash_table_grows_and_keys_stay_exact(monkeypatch):
    monkeypatch.setattr(hash_table, "SLOTS_PER_POINT", 1 / 4)
    # Odd keys that differ only in their top bits, each twice. Axis 0 steps to the next key.
    keys = (torch.arange(512, device=DEVICE) % 150 << 55 | 1).view(2, 256)
    vertices = hash_table.index_vertices(keys, torch.tensor([1 << 55, 2], device=DEVICE))
    assert len(vertices.slot_rows) > 128 + 2
    assert len(vertices.row_keys) == 151
    rows = vertices.slot_rows[vertices.entry_slots]
    assert torch.equal(vertices.row_keys[rows], keys)
    chain = rows[0, :150].tolist()
    assert vertices.neighbors[0, chain].T.tolist() == [[0, *chain[:-1]], [*chain[1:], 0]]
    assert not vertices.neighbors[1].any()


def test_position_lattice_is_reused_only_for_equal_features():
    backend = select_backend(torch.device(DEVICE), "triton", None, 1).backend
    domain = backend.create_domain((20,), torch.zeros(20, 1, device=DEVICE), None, None, None, None)
    first, same, wider = (
        backend.create_filter("lattice", term.features, "symmetric", False)
        for term in bind_terms([fw.Smoothness(sigma, 1) for sigma in (2, 2, 3)], domain, 2)
    )
    assert same is first
    assert wider is not first


def test_triton_rejects_cpu_device(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(fw.FieldwiseError, match="needs a CUDA device"):
        fw.refine(np.eye(3), logits=np.eye(3), backend="triton")


def test_every_kernel_compiles_for_sm_90():
    script = Path(__file__).parents[3] / "support" / "compile_kernels.py"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    source = "".join(
        path.read_text("utf-8") for path in Path(hash_table.__file__).parent.glob("*.py")
    )
    assert set(process.stdout.split()) == set(re.findall(r"def (\w+_kernel)\(", source))


@requires_gpu
@pytest.mark.parametrize("n_labels", [2, 21, 150, 1024])
def test_label_counts_match_torch(n_labels):
    tensors = create_batch(2, 70, 90, n_labels=n_labels)
    assert_backends_agree("triton", "torch", create_parameters(), *tensors)


@requires_gpu
@pytest.mark.parametrize("sigma_color", [3, 1e4], ids=["full table", "shared vertices"])
def test_extreme_vertex_counts_match_torch(sigma_color):
    parameters = replace(create_parameters(), terms=[fw.Appearance(200, sigma_color, 4)])
    assert_backends_agree("triton", "torch", parameters, *create_batch(1, 512, 511))


@requires_gpu
@pytest.mark.parametrize(
    "parameters", [None, create_parameters(), create_parameters("parallel", COSTS, "before")]
)
def test_twenty_repeats_give_identical_bits(parameters):
    arguments = parameters, "triton", *create_varied_batch(375, 500), parameters is not None
    expected = run_layer(*arguments)
    for _ in range(20):
        torch.testing.assert_close(run_layer(*arguments), expected, rtol=0, atol=0)

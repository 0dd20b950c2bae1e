import gc
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fieldwise as fw
from fieldwise.learn.forward_backward import ForwardPass
from fieldwise.torch import DenseCRFLayer
from tests.support.accelerator import DEVICE
from tests.support.layer_runs import create_batch, create_parameters


def create_inputs(*pixels, size=2, device=DEVICE):
    return [tensor.to(device) for tensor in create_batch(size, *pixels, n_channels=2)[:2]]


def compute_gradients(run, layer, *inputs):
    """Return the output of ``run``, then the gradients of the inputs and of the parameters."""
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    output = run(*inputs)
    return output, *torch.autograd.grad(output[:, 0].sum(), [*inputs, *layer.parameters()])


@pytest.mark.parametrize(("pixels", "stride"), [((9, 10), 1), ((4, 5, 6), 1), ((12, 16), 4)])
def test_layer_returns_log_of_refine_with_its_parameters(pixels, stride):
    layer = DenseCRFLayer(4).to(DEVICE)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    layer(*create_inputs(9, 10))[:, 0].mean().backward()
    optimizer.step()
    parameters, (logits, images) = layer.to_parameters(), create_inputs(*pixels, size=3)
    assert parameters.relative
    assert parameters != DenseCRFLayer(4).to_parameters()
    logits = logits[..., ::stride, ::stride]
    axes = {"batch_axis": 0, "label_axis": 1, "channel_axis": 1}
    expected = fw.refine(images, logits=logits, parameters=parameters, **axes)
    assert_allclose(layer(logits, images).detach().exp().cpu(), expected.marginals.cpu(), atol=1e-6)
    assert DenseCRFLayer(4, parameters).to_parameters() == parameters


def test_untrained_layer_matches_default_refine():
    logits, images = create_inputs(20, 30)
    expected = fw.refine(images, logits=logits, batch_axis=0, label_axis=1, channel_axis=1)
    torch.testing.assert_close(DenseCRFLayer(4)(logits, images).exp(), expected.marginals)


def test_coarse_logits_match_interpolate():
    layer, (logits, images) = DenseCRFLayer(4, create_parameters()), create_inputs(11, 14)
    upsample = partial(torch.nn.functional.interpolate, size=(11, 14), mode="bilinear")
    actual, expected = (
        compute_gradients(run, layer, logits[..., :3, :5], images)
        for run in (layer, lambda coarse, images: layer(upsample(coarse), images))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("update", ["concave", "cccp", "parallel"])
def test_gradients_match_finite_differences(update, backend):
    terms = [
        fw.Smoothness(1.5, 2 * (1 - np.eye(4))),
        fw.Appearance(2, (1, 2), 1.5, transform=np.eye(4), normalization="after"),
    ]
    parameters = fw.Parameters(terms, 2, update=update, intensity_range=3)
    layer = DenseCRFLayer(4, parameters, filter="exact", backend=backend).double()
    inputs = [tensor.double().requires_grad_() for tensor in create_inputs(2, 3, device="cpu")]
    # gradcheck perturbs its inputs in place, so the layer sees the changes to its own tensors.
    assert torch.autograd.gradcheck(
        lambda logits, image, *_: layer(logits, image),
        (*inputs, *layer.parameters()),
        atol=1e-7,
        rtol=1e-6,
        fast_mode=backend == "torch",
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_layer_compiles_to_one_graph_with_gradients():
    layer = DenseCRFLayer(4).to(DEVICE)
    # Inductor needs a C++ compiler on the CPU, and only calls the same operators.
    backend = "aot_eager" if DEVICE == "cpu" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, backend=backend, dynamic=True)
    for pixels in [(12, 16), (20, 10)]:
        logits, images = create_inputs(*pixels, size=3)
        actual, expected = (
            compute_gradients(run, layer, logits[..., ::2, ::2], images)
            for run in (compiled, layer)
        )
        torch.testing.assert_close(actual, expected)


def test_layer_runs_under_autocast():
    network, layer = torch.nn.Conv2d(2, 4, 1).to(DEVICE), DenseCRFLayer(4)
    _, image = create_inputs(9, 10)
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = network(image)
        result = layer(logits, image)
    assert result.dtype == torch.float32
    torch.testing.assert_close(result, layer(logits.float(), image))
    result[:, 0].sum().backward()
    assert network.weight.grad.abs().sum() > 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_layer_runs_in_dataloader_workers(start_method):
    logits, images = create_inputs(90, 100, device="cpu")
    refine, images = partial(DenseCRFLayer(4).requires_grad_(False), logits[:1]), images.split(1)
    expected = list(map(refine, images))
    options = {"num_workers": 1, "timeout": 120, "multiprocessing_context": start_method}
    loader = torch.utils.data.DataLoader(images, None, collate_fn=refine, **options)
    assert all(map(torch.equal, loader, expected, strict=True))


def count_forward_passes():
    gc.collect()
    return sum(issubclass(type(item), ForwardPass) for item in gc.get_objects())


@pytest.mark.parametrize("runs_backward", [True, False])
def test_recording_is_freed_by_backward_or_with_the_graph(runs_backward):
    baseline = count_forward_passes()
    loss = DenseCRFLayer(4)(*create_inputs(9, 10))[:, 0].sum()
    assert count_forward_passes() > baseline
    if runs_backward:
        loss.backward()
    else:
        del loss
    assert count_forward_passes() == baseline


def test_second_backward_gives_same_gradient():
    logits, image = create_inputs(9, 10)
    loss = DenseCRFLayer(4)(logits.requires_grad_(), image)[:, 0].sum()
    first, second = (torch.autograd.grad(loss, logits, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_activation_checkpointing_gives_same_gradients():
    layer, inputs = DenseCRFLayer(4), create_inputs(9, 10)
    checkpointed = partial(torch.utils.checkpoint.checkpoint, layer, use_reentrant=False)
    actual, expected = (compute_gradients(run, layer, *inputs) for run in (checkpointed, layer))
    torch.testing.assert_close(actual, expected)


def test_copied_saved_tensors_give_same_gradients():
    layer, inputs = DenseCRFLayer(4), create_inputs(9, 10)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        actual = compute_gradients(layer, layer, *inputs)
    expected = compute_gradients(layer, layer, *inputs)
    assert all(gradient.abs().sum() > 0 for gradient in expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_empty_batch_gives_empty_result():
    assert DenseCRFLayer(4)(*create_inputs(9, 10, size=0)).shape == (0, 4, 9, 10)


def test_layer_rejects_mismatched_shapes_and_damped_models():
    logits, image = create_inputs(9, 10)
    for invalid_logits in (logits[:1], logits[:, :3], logits[..., 0]):
        with pytest.raises(fw.FieldwiseError, match=r"expected \(batch, 4, \*cells\)"):
            DenseCRFLayer(4)(invalid_logits, image)
    with pytest.raises(fw.FieldwiseError, match=r"aspect ratio.*interpolate"):
        DenseCRFLayer(4)(logits[..., :5], image)
    with pytest.raises(fw.FieldwiseError, match="damping"):
        DenseCRFLayer(4, fw.Parameters([fw.Smoothness(1, -1)]))


def test_training_from_random_weights_halves_the_error():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_through_crf.py"))
    network_error, crf_error = example["main"]()
    assert crf_error < min(network_error / 2, 0.005)

"""Saving, casting, averaging and migrating the state of the layer."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch

import fieldwise as fw
from fieldwise.learn.parameterization import get_learnable_values
from fieldwise.torch import DenseCRFLayer
from tests.support.layer_runs import create_batch

EXPLICIT = fw.Parameters(
    [fw.Smoothness((1.1, 1.7), 0.7 * (1 - np.eye(4))), fw.Appearance(5.3, 0.9, 2.1)], 3
)
CONSTRUCTOR_OPTIONS = {"default": {"spacing": 0.7}, "explicit": {"parameters": EXPLICIT}}


@pytest.fixture
def stored():
    """Inputs, and models and optimizers that version 0.1 saved after two steps, with outputs."""
    return torch.load(Path(__file__).with_name("stored") / "version-0.1.pt")


def take_step(layer, optimizer, logits, image):
    optimizer.zero_grad()
    layer(logits, image)[:, 0].mean().backward()
    optimizer.step()


def assert_parameters_close(layer, expected_layer, rtol):
    actual, expected = (x.to_parameters() for x in (layer, expected_layer))
    assert actual.relative == expected.relative
    for name, value in get_learnable_values(expected).items():
        np.testing.assert_allclose(get_learnable_values(actual)[name], value, rtol=rtol)


@pytest.mark.parametrize("name", CONSTRUCTOR_OPTIONS)
def test_old_checkpoint_gives_old_results_and_resumes_training(name, stored):
    layer, inputs = (
        DenseCRFLayer(4, **CONSTRUCTOR_OPTIONS[name]),
        (stored["logits"], stored["image"]),
    )
    model, checkpoint = torch.nn.ModuleDict({"crf": layer}), stored[name]
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    torch.testing.assert_close(layer(*inputs), checkpoint["output"])
    take_step(layer, optimizer, *inputs)
    torch.testing.assert_close(layer(*inputs), checkpoint["output_after_step"], rtol=0, atol=1e-4)


def test_migrated_checkpoint_keeps_its_model_when_saved_again(stored):
    migrated, restored = DenseCRFLayer(4), DenseCRFLayer(4)
    torch.nn.ModuleDict({"crf": migrated}).load_state_dict(stored["default"]["model"])
    restored.load_state_dict(migrated.state_dict())
    assert restored.to_parameters() == migrated.to_parameters()
    assert not restored.to_parameters().relative
    restored.load_state_dict(DenseCRFLayer(4).state_dict())
    assert restored.to_parameters().relative


@pytest.mark.parametrize("name", CONSTRUCTOR_OPTIONS)
def test_state_dict_restores_start_and_offsets(name):
    layer, file = DenseCRFLayer(4, **CONSTRUCTOR_OPTIONS[name]), io.BytesIO()
    layer.start_term1_sigma_color *= 1.1
    take_step(layer, torch.optim.Adam(layer.parameters(), lr=0.1), *create_batch(2, 9, 10)[:2])
    torch.save(copy.deepcopy(layer).double().float().state_dict(), file)
    file.seek(0)
    restored = DenseCRFLayer(4, **CONSTRUCTOR_OPTIONS[name])
    restored.load_state_dict(torch.load(file))
    assert restored.to_parameters() == layer.to_parameters()


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_survives_cast_to_bfloat16(assign):
    layer, original = DenseCRFLayer(4), DenseCRFLayer(4)
    state = {name: value.bfloat16() for name, value in original.state_dict().items()}
    layer.load_state_dict(state, assign=assign)
    assert_parameters_close(layer, original, rtol=0.01)


def test_average_of_state_dicts_averages_starts():
    layers = [DenseCRFLayer(4, fw.Parameters([fw.Smoothness(s, s)])) for s in (1, 5, 3)]
    first, second = layers[0].state_dict(), layers[1].state_dict()
    layers[0].load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    assert layers[0].to_parameters() == layers[2].to_parameters()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_module_casts_keep_the_model(dtype):
    expected = DenseCRFLayer(4).to_parameters()
    assert DenseCRFLayer(4).type(dtype).to_parameters() == expected
    assert DenseCRFLayer(4).to(dtype).to_parameters() == expected

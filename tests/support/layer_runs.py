"""Random batches, and comparisons of the layer's results between back ends."""

import numpy as np
import torch

import fieldwise as fw
from fieldwise.torch import DenseCRFLayer
from tests.support.accelerator import device_for

COSTS = np.minimum(np.abs(np.subtract.outer(np.arange(4), np.arange(4))), 2)


def create_batch(size, *pixels, n_channels=3, n_labels=4):
    """Return logits, images and the weights of a loss. Each image has its own intensity scale."""
    generator = torch.Generator().manual_seed(0)
    logits, images, weights = (
        torch.randn(size, count, *pixels, generator=generator)
        for count in (n_labels, n_channels, n_labels)
    )
    return logits, images * (1 + torch.arange(size)).view(-1, *[1] * (len(pixels) + 1)), weights


def create_varied_batch(*pixels, n_channels=3):
    """Return a batch whose scores are smooth, noisy, blocky, hard and constant, in that order."""
    noisy, images, weights = create_batch(5, *pixels, n_channels=n_channels)
    coarse = 3 * noisy[..., *[slice(None, None, 6)] * len(pixels)]
    mode = "bilinear" if len(pixels) == 2 else "trilinear"
    logits = torch.nn.functional.interpolate(coarse, pixels, mode=mode)
    images += logits[:, :1]
    logits[1] += noisy[1]
    logits[2] = torch.nn.functional.interpolate(coarse, pixels)[2]
    logits[3] = 4.0 * (logits[3] == logits[3].amax(0))
    logits[4] = torch.arange(4.0).view(4, *[1] * len(pixels))
    return logits, images, weights


def create_parameters(update="concave", compatibility=2, normalization="symmetric", max_iter=3):
    scale = 0.1 if normalization == "none" else 1
    terms = [
        fw.Smoothness(1.5, scale, normalization=normalization),
        fw.Appearance(7, 40, scale * np.array(compatibility), normalization=normalization),
    ]
    return fw.Parameters(terms, max_iter, update=update, intensity_range=255)


def run_layer(parameters, backend, logits, images, weights, image_grad=True):
    """Return the marginals, and the gradients of the inputs and of the layer's parameters."""
    layer = DenseCRFLayer(logits.shape[1], parameters, backend=backend)
    inputs = [logits.clone().requires_grad_(), images.clone().requires_grad_(image_grad)]
    marginals = layer(*(tensor.to(device_for(backend)) for tensor in inputs)).exp().cpu()
    leaves = [*inputs[: 1 + image_grad], *layer.parameters()]
    return marginals.detach(), torch.autograd.grad((marginals * weights).sum(), leaves)


def assert_backends_agree(backend, reference, parameters, *tensors, **options):
    """Check marginals to 1e-4, and each gradient to 1e-3 of its largest entry."""
    (marginals, gradients), (expected_marginals, expected_gradients) = (
        run_layer(parameters, name, *tensors, **options) for name in (backend, reference)
    )
    torch.testing.assert_close(marginals, expected_marginals, rtol=0, atol=1e-4)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=1e-3 * float(expected.abs().max())
        )

"""Use every interface on a simulated accelerator, which refuses to mix with the host.

Registering a device changes torch for good, so this runs in a process of its own.
"""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import fieldwise as fw
from fieldwise.dense.backends import select_backend
from fieldwise.torch.inference import Inference

_setup_privateuseone_for_python_backend("foreign")
torch.foreign.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
DEVICE, aten = torch.device("foreign:0"), torch.ops.aten


class Foreign(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        outer = cls._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=DEVICE,
        )
        outer.inner = inner
        return outer

    def numpy(self, force=False):
        assert force
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return Simulation().__torch_dispatch__(operation, types, arguments, options)


class Simulation(TorchDispatchMode):
    max_downloaded = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
        foreign = any(isinstance(x, Foreign) for x in tensors)
        if foreign and operation not in (aten.copy_.default, aten._to_copy.default):
            assert all(isinstance(x, Foreign) or x.ndim == 0 for x in tensors), operation
        if options.get("device") is not None:
            was_foreign, foreign = foreign, options["device"].type == DEVICE.type
            if was_foreign and not foreign:
                Simulation.max_downloaded = max(Simulation.max_downloaded, tensors[0].numel())
            options["device"] = torch.device("cpu")
        inner, options = tree_map_only(Foreign, lambda x: x.inner, (arguments, options))
        result = operation(*inner, **options)
        if operation._schema.is_mutable and operation.__name__.partition(".")[0].endswith("_"):
            return arguments[0]
        return tree_map_only(torch.Tensor, Foreign, result) if foreign else result


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.device == DEVICE
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=tolerance)


def check_refine(image, logits):
    labels, mask = logits.argmax(0), image[0] > 0.1
    labels[:, 10:] = 255
    for arguments in (
        {"logits": logits.half()},
        {"probabilities": logits[0].sigmoid(), "mask": mask},
        {"energies": logits[:, ::4, ::4], "label_axis": 0},
        {"labels": labels, "ignore": 255, "parameters": fw.Parameters([fw.Smoothness(1, 2)])},
    ):
        expected = fw.refine(image, channel_axis=0, **arguments)
        moved = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), arguments)
        assert_close(
            fw.refine(image.to(DEVICE), channel_axis=0, **moved).marginals, expected.marginals
        )
    on_host = fw.refine(image.numpy(), logits=logits.numpy(), channel_axis=0, device=DEVICE)
    assert isinstance(on_host.labels, np.ndarray)


def check_mean_field(image, logits):
    terms = [fw.Appearance(9, 0.3, -2), fw.Gaussian(image.movedim(0, -1).to(DEVICE) * 3, 2)]
    unary = logits.movedim(0, -1)
    options = {"update": "cccp", "objective": True, "tol": 1e-3, "init": logits.argmax(0)}
    actual, expected = (
        fw.mean_field(fw.DenseCRF(scores, terms, image=image[0], mask=image[1] > 0.1), **options)
        for scores in (unary.to(DEVICE), unary)
    )
    assert_close(actual.marginals, expected.marginals)


def check_layer(images, logits):
    """Run the body of the layer's operators, into which the simulation does not reach."""
    options = {"spacing": 1, "filter": "lattice", "record": True, "feature_grad_terms": {0, 1}}
    for parameters in (fw.Parameters.default(), fw.Parameters.automatic()):
        gradients = []
        for device in (DEVICE, torch.device("cpu")):
            backend, inputs = (
                select_backend(device, None, None, 1).backend,
                [logits.to(device), images.to(device)],
            )
            Simulation.max_downloaded = 0
            inference = Inference(
                *inputs, parameters, backend, image_grad=not parameters.relative, **options
            )
            marginals = inference.get_log_marginals(device, torch.float32).exp()
            gradients.append(inference.backward(marginals[:, :1] * marginals, *inputs, True)[0])
            # The estimates read a sample whose fixed size exceeds that of these small inputs.
            assert parameters.relative or Simulation.max_downloaded < logits.numel() / 2
        assert_close(*gradients)


def check_fit(images, logits):
    def create_samples(device):
        for image, z in zip(images.to(device), logits.to(device), strict=True):
            yield fw.Sample(image, (image[0] * 4).long(), logits=z, channel_axis=0)

    Simulation.max_downloaded = 0
    actual, expected = (fw.fit(create_samples(device), max_iter=2) for device in (DEVICE, "cpu"))
    assert Simulation.max_downloaded
    np.testing.assert_allclose(actual.losses, expected.losses, atol=1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    images, logits = torch.rand(2, 3, 24, 40), torch.randn(2, 8, 24, 40)
    with Simulation(), torch.autograd.set_multithreading_enabled(False):
        check_refine(images[0], logits[0])
        check_mean_field(images[0], logits[0])
        check_layer(images, logits)
        check_fit(images, logits)

"""Compile every Triton kernel for an H100, on a machine without a GPU, and print their names.

It runs a training step in which each launch compiles its kernel and computes nothing. That needs a
process of its own, in which Triton's interpreter is off.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import fieldwise as fw
from fieldwise.dense.backends.torch.backend import TorchBackend
from fieldwise.dense.backends.triton.backend import TritonBackend
from fieldwise.torch import DenseCRFLayer

run_kernel = triton.JITFunction.run


def compile_kernel(kernel, *arguments, grid, warmup, **options):
    assert run_kernel(kernel, *arguments, grid=grid, warmup=True, **options).asm["cubin"]
    print(kernel.__name__, flush=True)


if __name__ == "__main__":
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    triton.JITFunction.run = compile_kernel
    TritonBackend.__init__ = TorchBackend.__init__
    # The outputs of the kernels are never written, and zeros are valid indices.
    torch.Tensor.new_empty, torch.empty_like = torch.Tensor.new_zeros, torch.zeros_like

    logits, image = torch.randn(2, 5, 16, 16, requires_grad=True), torch.rand(2, 1, 16, 16)
    parameters = fw.Parameters([fw.Appearance(3, 1, 2)], max_iter=2, unary_scale=2)
    DenseCRFLayer(5, parameters, backend="triton")(logits, image).sum().backward()
    parameters = fw.Parameters(parameters.terms, max_iter=1, update="parallel")
    fw.refine(image[0, 0], logits=logits[0], parameters=parameters, backend="triton")
    # The default model blurs and upsamples, with and without an addend.
    fw.refine(image[0, 0], logits=logits[0, :, ::2, ::2], label_axis=0, backend="triton")

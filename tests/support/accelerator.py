"""The devices on which tests run the dense back ends: a GPU if there is one.

Without a GPU, Triton's interpreter runs the kernels on the CPU. It is slow, so only the tests of
the kernels use it. It must be enabled before Triton is imported.
"""

import os

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
DEVICE_BACKENDS = ["torch", "triton"] if HAS_GPU else ["torch"]
BACKENDS = ["numba", *DEVICE_BACKENDS]

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def device_for(backend):
    return "cpu" if backend == "numba" else DEVICE

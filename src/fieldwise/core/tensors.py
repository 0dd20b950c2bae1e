"""Helpers for code that takes NumPy arrays and torch tensors alike. None imports torch."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_tensor(values: object) -> bool:
    # A tensor can exist only if torch is already imported, so the slow import is never needed.
    return isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def get_namespace(array: object) -> Any:
    """Return the module, ``numpy`` or ``torch``, whose functions take ``array``."""
    return get_loaded_torch() if is_tensor(array) else np


def get_loaded_torch() -> Any:
    return sys.modules["torch"]


def to_host(values: Any) -> NDArray[Any]:
    """Convert ``values`` to a NumPy array: a view if it is on the CPU in a dtype of NumPy."""
    if not is_tensor(values):
        return np.asarray(values)
    torch = get_loaded_torch()
    narrow = values.is_floating_point() and values.itemsize < 4 and values.dtype != torch.half
    return (values.float() if narrow else values).numpy(force=True)


def to_device(array: NDArray[Any], device: object) -> Any:
    """Copy ``array``, which may have any strides and byte order, to a tensor on ``device``."""
    dtype = array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.float64
    is_cuda = str(device).startswith("cuda")
    # CUDA stages pageable memory before the call returns, so it needs neither a copy nor a wait.
    is_usable = is_cuda and array.flags.writeable and min(array.strides, default=0) >= 0
    source = np.array(array, dtype, order="C", copy=None if is_usable else True)
    return get_loaded_torch().from_numpy(source).to(device, non_blocking=is_cuda)


def convert_like(array: NDArray[Any], reference: Any) -> Any:
    """Return ``array`` with the type and device of ``reference``, and its precision if float."""
    if array.dtype.kind == "f":
        array = array.astype(f"f{reference.itemsize}", copy=False)
    return to_device(array, reference.device) if is_tensor(reference) else array


def sum_columns(rows: Any) -> NDArray[np.float64]:
    if is_tensor(rows):
        return to_host(rows.sum(0)).astype(np.float64)
    return np.einsum("il->l", rows, dtype=np.float64)

"""Selection of the back end that runs dense inference, and of the device of its results."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from fieldwise.core.checks import validate_choice
from fieldwise.core.errors import FieldwiseError, import_extra
from fieldwise.core.results import MarginalResult
from fieldwise.core.tensors import get_loaded_torch, is_tensor, to_host
from fieldwise.core.threads import resolve_thread_count
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.backends.numba.backend import NumbaBackend

BACKENDS = ("numba", "torch", "triton")


class BackendSelection(NamedTuple):
    backend: Backend
    output_device: Any
    """The device of the results, or None if they are NumPy arrays."""

    def convert_result[Result: MarginalResult](self, result: Result) -> Result:
        """Return ``result`` with its arrays on the output device."""
        labels = self._convert_array(result.labels)
        labels = labels.long() if is_tensor(labels) else labels.astype("int32", copy=False)
        return type(result)(**vars(result) | {"labels": labels}).map_marginals(self._convert_array)

    def _convert_array(self, array: Any) -> Any:
        if self.output_device is None:
            return to_host(array)
        return get_loaded_torch().as_tensor(array, device=self.output_device)


def find_input_device(arguments: Iterable[Any]) -> Any:
    """Return the device of the tensors among ``arguments``, preferring an accelerator, or None."""
    devices = [argument.device for argument in arguments if is_tensor(argument)]
    return min(devices, key=lambda device: device.type == "cpu", default=None)


def select_backend(
    input_device: Any, backend: str | None, device: Any, threads: int | None
) -> BackendSelection:
    """Apply the caller's options. ``input_device`` is that of the input tensors, or None."""
    compute_device = input_device if device is None else device
    on_cpu = compute_device is None or str(compute_device).partition(":")[0] == "cpu"
    name = validate_choice(backend or ("numba" if on_cpu else "torch"), "backend", BACKENDS)
    output_device = None if input_device is None else compute_device
    thread_count = resolve_thread_count(threads)
    if name == "numba":
        if device is not None and not on_cpu:
            raise FieldwiseError(
                f"backend='numba' runs on the CPU, but device is {device}. Leave backend out.",
                parameter="backend",
            )
        return BackendSelection(NumbaBackend(thread_count), output_device)
    import_extra("torch", "torch")
    torch_device = "cpu" if compute_device is None else compute_device
    has_host_data = input_device is None
    if name == "triton":
        import_extra("triton", "torch")
        from fieldwise.dense.backends.triton.backend import TritonBackend

        return BackendSelection(
            TritonBackend(torch_device, has_host_data=has_host_data), output_device
        )
    from fieldwise.dense.backends.torch.backend import TorchBackend

    return BackendSelection(TorchBackend(torch_device, has_host_data=has_host_data), output_device)

"""The layer: its tensors, its checkpoints and the checks of its inputs."""

from collections.abc import Callable
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fieldwise.core.checks import as_real_array, validate_choice, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.model.domain import validate_spacing
from fieldwise.dense.model.parameter_file import format_parameters
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.permutohedral import FILTERS
from fieldwise.learn.initialization import expand_per_label
from fieldwise.learn.parameterization import check_learnable, get_learnable_values
from fieldwise.torch.model import resolve_model
from fieldwise.torch.operators import infer


class DenseCRFLayer(torch.nn.Module):
    """Mean-field inference in a dense CRF, differentiable in its inputs and its parameters.

    Parameters
    ----------
    n_labels : int
        The number of channels of the logits.
    parameters : Parameters, optional
        The initial model. Each weight, sigma and transform is learned in the shape it has here,
        along with a scale and a bias for each label. By default the model is estimated from each
        image as in ``refine``, and the layer learns multipliers of its sigmas and, for each
        label, of its Potts weights.
    spacing : float or sequence of float, optional
        The distance between pixels along each spatial axis.
    filter : {"lattice", "exact"}
        ``"exact"`` takes quadratic time, in float64.
    threads : int, optional
        By default ``torch.get_num_threads()``, which is 1 in a DataLoader's worker.
    backend : {"numba", "torch", "triton"}, optional
        By default it follows from the device of the logits, as in ``refine``.

    Attributes
    ----------
    offsets : torch.nn.ParameterDict
        The learnable tensors, by names such as ``term1_sigma_color``. Each starts at zero, and any
        value is valid. Freezing the sigmas and transforms makes the backward pass faster.

    Raises
    ------
    FieldwiseError
        If ``parameters`` is for another number of labels, has a ``Gaussian`` term, or has a
        compatibility that needs damping.

    Examples
    --------
    >>> import torch
    >>> from fieldwise.torch import DenseCRFLayer
    >>> coarse_logits, images = torch.randn(2, 3, 6, 8), torch.rand(2, 1, 24, 32)
    >>> DenseCRFLayer(n_labels=3)(coarse_logits, images).shape
    torch.Size([2, 3, 24, 32])
    """

    def __init__(
        self,
        n_labels: int,
        parameters: Parameters | None = None,
        *,
        spacing: ArrayLike | None = None,
        filter: str = "lattice",
        threads: int | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.n_labels = validate_integer(n_labels, "n_labels", minimum=2)
        spacing = as_real_array(1 if spacing is None else spacing, "spacing")
        self.spacing = tuple(validate_spacing(spacing, spacing.size).tolist())
        self.threads, self.backend = threads, backend
        self.filter = validate_choice(filter, "filter", FILTERS)
        if not isinstance(parameters, Parameters | None):
            raise FieldwiseError(
                f"parameters must be a Parameters, not a {type(parameters).__name__}.",
                parameter="parameters",
            )
        if parameters is None:
            # A checkpoint of version 0.1 selects the second, which was the default then.
            models = Parameters.automatic(), Parameters.default(spacing)
            templates = [expand_per_label(model, self.n_labels, "per-label") for model in models]
            self.register_buffer("uses_fixed_model", torch.zeros((), dtype=torch.float64))
        else:
            check_learnable(parameters, self.n_labels)
            templates = [expand_per_label(parameters, self.n_labels, "potts")]
        self._templates = "\f".join(map(format_parameters, templates))
        values = get_learnable_values(templates[0])
        names = [name for name in get_learnable_values(templates[-1]) if name != "unary_weights"]
        self.offsets = torch.nn.ParameterDict(
            {name: torch.zeros(values[name].shape) for name in names}
        )
        for name in names:
            self.register_buffer(f"start_{name}", torch.from_numpy(values[name]))

    def to_parameters(self) -> Parameters:
        """Return the current model, for ``refine`` or ``Parameters.save``."""
        names = " ".join(self.offsets)
        return resolve_model(self._templates, names, *self._flatten_state()).parameters

    def forward(self, logits: Tensor, image: Tensor) -> Tensor:
        """Return log-marginals of shape ``(batch, n_labels, *pixels)``.

        Parameters
        ----------
        logits : Tensor
            Shape ``(batch, n_labels, *cells)``. If ``cells`` differs from ``pixels``, the logits
            are interpolated linearly, as by ``interpolate`` with ``align_corners=False``.
        image : Tensor
            Shape ``(batch, channels, *pixels)``: any features that should guide the labels.

        Returns
        -------
        Tensor
            Float64 if ``logits`` is, and otherwise float32.
        """
        if (
            logits.ndim < 3
            or image.ndim != logits.ndim
            or logits.shape[:2] != (image.shape[0], self.n_labels)
        ):
            raise FieldwiseError(
                f"logits has shape {tuple(logits.shape)} and image {tuple(image.shape)}, expected "
                f"(batch, {self.n_labels}, *cells) and (batch, channels, *pixels), with the same "
                "batch size and number of axes."
            )
        tensors = {"logits": logits, "image": image, **dict(self.offsets.items())}
        grad_names = [name for name, tensor in tensors.items() if tensor.requires_grad]
        return infer(
            logits,
            image,
            *self._flatten_state(),
            self._templates,
            " ".join(self.offsets.keys()),
            " ".join(grad_names) if torch.is_grad_enabled() else "",
            self.spacing,
            self.filter,
            self.threads,
            self.backend,
        )[0]

    def extra_repr(self) -> str:
        return f"n_labels={self.n_labels}, filter={self.filter!r}"

    def _flatten_state(self) -> tuple[Tensor, Tensor]:
        """Return the arguments ``offsets`` and ``starts`` of ``resolve_model``."""
        starts = [getattr(self, f"start_{name}") for name in self.offsets]
        starts.append(
            self.uses_fixed_model if hasattr(self, "uses_fixed_model") else starts[0].new_zeros(())
        )
        offsets = [offset.reshape(-1) for offset in self.offsets.values()]
        return torch.cat(offsets), torch.cat([start.reshape(-1) for start in starts])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the buffers in float64, so that casts such as ``half()`` do not alter the model."""
        buffers = list(self.buffers(recurse=False))

        def convert(tensor: Tensor) -> Tensor:
            if tensor.is_meta or not any(tensor is buffer for buffer in buffers):
                return fn(tensor)
            device = fn(tensor.new_empty(0, dtype=torch.float32)).device
            # Apple's GPUs have no float64.
            return tensor if device.type == "mps" else tensor.to(device)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        """Migrate a checkpoint of version 0.1, whose starts are the bits of float64s in int64s."""
        for key in [f"{prefix}start_{name}" for name in self.offsets]:
            if (start := state_dict.get(key)) is not None and start.dtype == torch.int64:
                state_dict[key] = start.view(torch.float64)
                if hasattr(self, "uses_fixed_model"):
                    state_dict[f"{prefix}uses_fixed_model"] = state_dict[key].new_ones(())
        super()._load_from_state_dict(state_dict, prefix, *arguments)

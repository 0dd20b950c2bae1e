"""The conversion between a layer's flat tensors and its ``Parameters``."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fieldwise.core.checks import Array
from fieldwise.core.tensors import to_host
from fieldwise.dense.model.parameter_file import parse_parameters
from fieldwise.dense.model.parameters import Parameters
from fieldwise.learn.parameterization import Parameterization, get_learnable_values, replace_values


class LayerModel(NamedTuple):
    """The current ``parameters`` of a layer, and the learnable values that give them."""

    parameters: Parameters
    variables: list[tuple[Parameterization, Array]]
    """Each learnable value with its offset, in the order of the flat tensors."""

    def compute_offset_gradient(self, gradients: Sequence[Mapping[str, Array]]) -> Array:
        """Return the flat gradient of the offsets, given the values' for each part of a batch."""
        totals = []
        for variable, offset in self.variables:
            totals.append(np.zeros(offset.shape))
            for by_name in gradients:
                if variable.name in by_name:
                    totals[-1] += variable.compute_offset_gradient(offset, by_name[variable.name])
        return np.concatenate(totals, axis=None)


def resolve_model(templates: str, names: str, offsets: Tensor, starts: Tensor) -> LayerModel:
    """Return the model at the flat ``offsets`` from ``starts``.

    ``templates`` has parameter files separated by form feeds, and the last element of ``starts``
    is the index of the one to use. ``names`` has the learnable values, separated by spaces.
    """
    # One transfer, since each synchronizes with the device.
    values = to_host(torch.cat([offsets.to(starts), starts])).astype(np.float64)
    return _build_model(templates, names, values.tobytes())


@lru_cache(maxsize=8)
def _build_model(templates: str, names: str, buffer: bytes) -> LayerModel:
    values = np.frombuffer(buffer)
    template = _parse_template(templates.split("\f")[round(values[-1])])
    offsets, starts = values[:-1].reshape(2, -1)
    template_values, variables, first = get_learnable_values(template), [], 0
    for name in names.split():
        shape = template_values[name].shape
        window = slice(first, first := first + math.prod(shape))
        variable = Parameterization(name, starts[window].reshape(shape))
        variables.append((variable, offsets[window].reshape(shape)))
    current = {variable.name: variable.compute_value(offset) for variable, offset in variables}
    return LayerModel(replace_values(template, current), variables)


@lru_cache(maxsize=8)
def _parse_template(text: str) -> Parameters:
    return parse_parameters(text, Parameters)

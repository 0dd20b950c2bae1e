"""Stochastic gradient descent on a loss that is pooled over a data set, one sample per step.

A line search would stall, because the loss is discontinuous where lattice vertices appear.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.terms import bind_terms
from fieldwise.learn.forward_backward import ForwardPass
from fieldwise.learn.initialization import Regression
from fieldwise.learn.losses import LOSSES, SHARPENING_POWERS, ClassStatistics, Prediction
from fieldwise.learn.parameterization import (
    KERNEL_FIELDS,
    Parameterization,
    find_feature_grad_terms,
    get_learnable_values,
    replace_values,
)
from fieldwise.learn.sample import Dataset, Sample

# Relative parameters are already scaled to each image, so they start closer to the optimum.
_SHARED_LEARNING_RATES = {"absolute": 0.15, "relative": 0.06}
# Relative parameters count as evidence equal to this many training samples.
_PRIOR_SAMPLE_COUNT = 2
# For the entries of a scalar, a vector and a matrix.
_ENTRY_LEARNING_RATES = (0, 0.03, 0.01)
_ENTRY_WEIGHT_DECAY = 0.3
_BETA1, _BETA2 = 0.8, 0.98


class Adam:
    """Adam with a cosine schedule over ``n_steps`` steps, for one offset of shape ``shape``.

    The offset is a component that all entries share, if ``shared_rate`` > 0, plus a component
    for each entry. A few images determine the first well and the second poorly, so the second has a
    lower learning rate and weight decay. The shared component keeps ``offset >= min_offset``.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        shared_rate: float,
        n_steps: int,
        min_offset: ArrayLike = -math.inf,
    ) -> None:
        self._shape, self._has_shared_component = shape, shared_rate > 0
        self._n_steps, self._step_count, self._min_offset = n_steps, 0, np.ravel(min_offset)
        # Index 0 is the shared component.
        entry_rates = [_ENTRY_LEARNING_RATES[len(shape)]] * math.prod(shape)
        self._rates = np.array([shared_rate, *entry_rates])
        self._components, self._first_moment, self._second_moment = np.zeros((3, len(self._rates)))

    @property
    def offset(self) -> Array:
        return (self._components[0] + self._components[1:]).reshape(self._shape)

    def step(self, grad_offset: Array) -> None:
        grad_entries = np.ravel(grad_offset - grad_offset.mean() * self._has_shared_component)
        grad = np.concatenate([[grad_offset.sum()], grad_entries])
        schedule = (1 + math.cos(math.pi * self._step_count / self._n_steps)) / 2
        self._step_count += 1
        self._first_moment += (1 - _BETA1) * (grad - self._first_moment)
        self._second_moment += (1 - _BETA2) * (grad**2 - self._second_moment)
        mean = self._first_moment / (1 - _BETA1**self._step_count)
        magnitude = np.sqrt(self._second_moment / (1 - _BETA2**self._step_count))
        direction = mean / (magnitude + 1e-30)
        components = self._components
        direction[1:] += _ENTRY_WEIGHT_DECAY * components[1:]
        components -= schedule * self._rates * direction
        components[0] = max(components[0], (self._min_offset - components[1:]).max())


class Trainer:
    """The state of one fit: an optimizer for each learnable value, and the pooled statistics.

    The pooled statistics are the sum of each sample's ``ClassStatistics`` at its latest step.

    Parameters
    ----------
    initial
        The parameters at offset 0. Each value is learned in the shape that it has here.
    regression
        The regression that gave ``initial.unary_weights``, if the samples have features.
    min_sigma
        The lower limit of spatial sigmas.
    """

    def __init__(
        self,
        initial: Parameters,
        dataset: Dataset,
        backend: Backend,
        *,
        loss: str,
        learn_kernels: bool,
        regression: Regression | None,
        n_steps: int,
        min_sigma: float,
    ) -> None:
        self._initial, self._dataset, self._backend = initial, dataset, backend
        self._loss, self._power = LOSSES[loss], SHARPENING_POWERS.get(loss, 1)
        self._regression = regression
        # Regression weights make a scale redundant.
        frozen_fields = (
            "unary_scale" if regression else "unary_weights",
            *(() if learn_kernels else KERNEL_FIELDS),
        )
        self._variables = {
            name: Parameterization(name, value)
            for name, value in get_learnable_values(initial).items()
            if not name.endswith(frozen_fields)
        }
        shared_rate = _SHARED_LEARNING_RATES["relative" if initial.relative else "absolute"]
        self._optimizers = {
            name: Adam(
                variable.start.shape,
                shared_rate * variable.is_multiplicative,
                n_steps,
                variable.compute_min_offset(min_sigma),
            )
            for name, variable in self._variables.items()
        }
        self._sample_statistics: dict[int, Array] = {}
        self._pooled_statistics: Array = np.zeros(())

    def check_sample(self, sample: Sample) -> None:
        """Raise any error that inference on ``sample`` would raise, without running it."""
        domain, logits, parameters, *_ = sample.read(self._initial, self._backend)
        bind_terms(parameters.terms, domain, logits.shape[1])
        self._dataset.read_target(sample, logits.shape[1])

    def check_labeled(self) -> None:
        """Raise if the pooled statistics have no labeled pixel."""
        if not ClassStatistics(*self._pooled_statistics).target_count.any():
            raise self._dataset.build_unlabeled_error("learned")

    def compute_result(self, fraction: float) -> Parameters:
        """Return ``fraction`` of the update, shrunk toward relative initial parameters.

        With few samples, the minimum of the training loss generalizes worse than a point between
        it and the default.
        """
        n_samples, prior_count = len(self._sample_statistics), _PRIOR_SAMPLE_COUNT
        shrinkage = n_samples / (n_samples + prior_count) if self._initial.relative else 1
        return self._compute_parameters(fraction * shrinkage)

    def _compute_parameters(self, fraction: float = 1) -> Parameters:
        """Return the parameters at ``fraction`` times the current offsets."""
        values = {
            name: self._variables[name].compute_value(fraction * offset)
            for name, offset in self._compute_offsets().items()
        }
        return replace_values(self._initial, values)

    def initialize_statistics(self, index: int, sample: Sample) -> None:
        """Add a sample to the pooled statistics. Call it for every sample before the first step."""
        forward = ForwardPass(sample, self._initial, self._backend, record=False)
        self._update_statistics(index, sample, forward)

    def step(self, index: int, sample: Sample) -> float:
        """Take one optimizer step on ``sample``, and return the pooled loss before the step."""
        forward = ForwardPass(
            sample,
            self._compute_parameters(),
            self._backend,
            feature_grad_terms=find_feature_grad_terms(self._variables),
        )
        prediction = self._update_statistics(index, sample, forward)
        loss, grad_statistics = self._loss(ClassStatistics(*self._pooled_statistics))
        if not prediction.statistics.target_count.any():
            return loss
        grad_values = forward.backward(prediction.backward(grad_statistics)).parameters
        grad_offsets = {
            name: self._variables[name].compute_offset_gradient(offset, grad_values[name])
            for name, offset in self._compute_offsets().items()
        }
        if self._regression:
            mean = self._regression.feature_mean
            grad_offsets["unary_weights"] -= np.outer(grad_offsets["unary_bias"], mean)
        for name, optimizer in self._optimizers.items():
            optimizer.step(grad_offsets[name])
        return loss

    def _compute_offsets(self) -> dict[str, Array]:
        offsets = {name: optimizer.offset for name, optimizer in self._optimizers.items()}
        if self._regression:
            # The optimizers work on the weights and biases of standardized features.
            offsets["unary_weights"] /= self._regression.feature_std
            offsets["unary_bias"] -= offsets["unary_weights"] @ self._regression.feature_mean
        return offsets

    def _update_statistics(self, index: int, sample: Sample, forward: ForwardPass) -> Prediction:
        target = self._dataset.read_target(sample, forward.log_marginals.shape[1])
        target = forward.domain.select_rows(target[..., None])[:, 0]
        prediction = Prediction(forward.log_marginals, target, self._power)
        statistics, previous = (
            np.array(prediction.statistics),
            self._sample_statistics.get(index, 0),
        )
        self._pooled_statistics = self._pooled_statistics + statistics - previous
        self._sample_statistics[index] = statistics
        return prediction

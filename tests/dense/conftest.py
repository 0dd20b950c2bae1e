import numpy as np
import pytest

import fieldwise as fw
from tests.support.accelerator import BACKENDS, device_for


class CheckedBackend:
    """Runs dense inference on one back end, and checks each result against the Numba back end."""

    def __init__(self, name):
        self.name = name

    def refine(self, *arguments, **options):
        return self._run(fw.refine, arguments, options)

    def mean_field(self, *arguments, **options):
        return self._run(fw.mean_field, arguments, options)

    def _run(self, function, arguments, options):
        if self.name == "numba":
            return function(*arguments, **options)
        actual = function(*arguments, backend=self.name, device=device_for(self.name), **options)
        if "callback" not in options:
            expected = function(*arguments, **options)
            np.testing.assert_allclose(actual.marginals, expected.marginals, rtol=0, atol=1e-4)
            assert actual.labels.dtype == expected.labels.dtype
        return actual


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each dense back end in turn. Call ``backend.refine`` or ``backend.mean_field``."""
    return CheckedBackend(request.param)

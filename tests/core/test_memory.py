"""The available memory under the limits of a process."""

import psutil
import pytest

from fieldwise.core.errors import TooLargeError
from fieldwise.core.memory import get_available_memory, require_memory


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs rlimits")
@pytest.mark.parametrize(("name", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_available_memory_respects_rlimit(name, usage):
    process, resource = psutil.Process(), getattr(psutil, name)
    soft, hard = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), usage) + 2**28, hard))
    try:
        assert 2**27 < get_available_memory() < 2**28 + 2**24
        with pytest.raises(TooLargeError, match=r"needs about 0\.5 GB"):
            require_memory(2**29, "The job", "")
    finally:
        process.rlimit(resource, (soft, hard))

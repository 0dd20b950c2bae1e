"""The interface of pydensecrf. Import it from here, or call ``install`` and import it as usual."""

import sys

from fieldwise.compat.pydensecrf import densecrf, eigen, utils
from fieldwise.core.errors import FieldwiseError

__all__ = ["densecrf", "eigen", "install", "utils"]


def install() -> None:
    """Make ``import pydensecrf`` give this package, for the rest of this process.

    Call it before importing the code that uses pydensecrf. A worker process that is not forked
    from this one needs its own call.

    Raises
    ------
    FieldwiseError
        If another pydensecrf has already been imported.
    """
    package = sys.modules[__name__]
    loaded = sys.modules.get("pydensecrf")
    if loaded not in (None, package):
        raise FieldwiseError(
            f"pydensecrf is already imported ({loaded!r}), and code that holds it would keep "
            "using it. Call install() before the first import of pydensecrf."
        )
    sys.modules["pydensecrf"] = package
    for module in (densecrf, eigen, utils):
        sys.modules[module.__name__.removeprefix("fieldwise.compat.")] = module

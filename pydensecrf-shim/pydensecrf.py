"""On import, this module replaces itself with ``fieldwise.compat.pydensecrf``."""

import sys

from fieldwise.compat.pydensecrf import install

del sys.modules[__name__]
install()

"""Unedited scripts get the drop-in through ``install`` or through the shim distribution."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

import fieldwise as fw
from fieldwise.compat.pydensecrf import install

SHIM_DIRECTORY = Path(__file__).parents[2] / "pydensecrf-shim"
UNEDITED_SCRIPT = """
import pydensecrf.densecrf as dcrf
from pydensecrf import eigen, utils
from pydensecrf.utils import unary_from_softmax
print(dcrf.DenseCRF2D.__module__, eigen.__name__, unary_from_softmax is utils.unary_from_softmax)
"""
INSTALL_TWICE = "from fieldwise.compat.pydensecrf import install; install(); install()"


@pytest.mark.parametrize(("prefix", "paths"), [(INSTALL_TWICE, []), ("", [str(SHIM_DIRECTORY)])])
def test_import_of_pydensecrf_gives_the_drop_in(prefix, paths):
    python_path = os.pathsep.join([*paths, os.environ.get("PYTHONPATH", "")])
    output = subprocess.check_output(
        [sys.executable, "-c", prefix + UNEDITED_SCRIPT],
        env=os.environ | {"PYTHONPATH": python_path},
        text=True,
    )
    package = "fieldwise.compat.pydensecrf"
    assert output.split() == [f"{package}.densecrf", f"{package}.eigen", "True"]


def test_install_rejects_an_already_imported_pydensecrf(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydensecrf", types.ModuleType("pydensecrf"))
    with pytest.raises(fw.FieldwiseError, match="before the first import"):
        install()

"""Reading and writing sparse models, in the format that the file's suffix names."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fieldwise.core.checks import validate_choice
from fieldwise.core.errors import FieldwiseError, prefix_errors
from fieldwise.core.files import atomic_path, check_outputs
from fieldwise.io.models import opengm, uai
from fieldwise.io.models.table_order import TABLE_ORDERS, TableOrder
from fieldwise.io.models.tokenizer import COMPRESSIONS
from fieldwise.sparse.arguments import check_model
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.costs import copy_costs
from fieldwise.sparse.model.factor_graph import FactorGraph
from fieldwise.sparse.model.structure import extract_shared_term

_TEXT_SUFFIXES, _HDF5_SUFFIXES = (".uai", ".lg"), (".h5", ".hdf5")


def get_format_suffix(path: Path) -> str:
    """Return the suffix of ``path`` that names a model format, in lower case."""
    is_compressed = path.suffix.lower() in COMPRESSIONS
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    if suffix in _TEXT_SUFFIXES or (suffix in _HDF5_SUFFIXES and not is_compressed):
        return suffix
    raise FieldwiseError(
        f"{path}: a model's name must end in .uai, in .LG if its tables hold logarithms, in either "
        "with .gz, .xz or .bz2, or in .h5 for OpenGM."
    )


def read_model(
    path: str | os.PathLike[str],
    evidence: str | os.PathLike[str] | Mapping[int, int] | None = None,
    *,
    group: str | None = None,
    table_order: TableOrder = "auto",
) -> FactorGraph:
    """Read a model in the UAI or OpenGM format.

    Parameters
    ----------
    path : path-like
        A ``.uai`` file (MARKOV or BAYES), whose costs are −ln of its entries, or an ``.LG`` file,
        whose entries are logarithms; either may end in ``.gz``, ``.xz`` or ``.bz2``. Or an OpenGM
        ``.h5`` file.
    evidence : path-like or mapping, optional
        A UAI evidence file, or ``{variable: label}``. Variables keep their indices. Impossible
        evidence gives a model that forbids every labeling.
    group : str, optional
        The model's group in an HDF5 file. By default ``"gm"``, or the only group.
    table_order : {"auto", "standard", "pgmpy", "pyagrum"}
        The order of the entries in a UAI table, in which pgmpy and pyAgrum depart from the
        standard. ``"auto"`` detects it, and raises an error if the file is ambiguous.

    Returns
    -------
    FactorGraph

    Raises
    ------
    FieldwiseError
        If the file is invalid or ambiguous. The message names the line or the dataset.
    TooLargeError
        If the model exceeds a documented limit or the available memory.

    Examples
    --------
    >>> fw.write_model(fw.GridModel(np.zeros((2, 2, 3)), fw.Potts(1)), "grid.uai")
    >>> fw.read_model("grid.uai", evidence={0: 2}).energy([2, 2, 2, 0])
    2.0
    """
    path = Path(path)
    suffix = get_format_suffix(path)
    validate_choice(table_order, "table_order", TABLE_ORDERS)
    with prefix_errors(path):
        if suffix in _HDF5_SUFFIXES:
            factors = opengm.read_factors(path, group)
        else:
            factors = uai.read_factors(path, table_order, is_logarithmic=suffix == ".lg")
    # A relative error of 2^-53 in an entry is an absolute error of 2^-53 in its logarithm.
    model = FactorGraph.from_factors(extract_shared_term(factors, noise=suffix == ".uai"))
    if isinstance(evidence, str | os.PathLike):
        with prefix_errors(Path(evidence)):
            return _apply_evidence(model, uai.read_evidence(Path(evidence)))
    return model if evidence is None else _apply_evidence(model, evidence)


def _apply_evidence(model: FactorGraph, evidence: Mapping[int, int]) -> FactorGraph:
    """Return ``model.given(evidence)``, or an infeasible model if a unary cost forbids it."""
    try:
        return model.given(evidence)
    except FieldwiseError:
        # With finite unary costs, only invalid evidence raises again.
        starts = model.factors.unary.starts
        unary = copy_costs(np.zeros(starts[-1]), starts, str)
        factors = model.factors._replace(unary=unary, constant=math.inf)
    return FactorGraph.from_factors(factors).given(evidence)


def write_model(model: SparseModel, path: str | os.PathLike[str], *, group: str = "gm") -> None:
    """Write a grid, graph or factor graph in any format of ``read_model``.

    An existing file is replaced atomically. In an HDF5 file only ``group`` is replaced, and all
    other contents are kept. A grid's nodes are numbered in row-major order.

    Parameters
    ----------
    model : SparseModel
        The model to write.
    path : path-like
        The output file, whose suffix selects the format.
    group : str
        The model's group in an HDF5 file.

    Raises
    ------
    FieldwiseError
        If the suffix is unknown, or the tables of a text file would exceed 2^30 numbers.
    OSError
        If writing fails. An existing file is then unchanged.

    Examples
    --------
    >>> model = fw.GridModel(np.zeros((2, 2, 3)), fw.Potts(1))
    >>> fw.write_model(model, "models.h5", group="grid")
    >>> fw.read_model("models.h5", group="grid").shape
    (4,)
    """
    factors, path = check_model(model, "write_model").factors, Path(path)
    suffix = get_format_suffix(path)
    check_outputs([path], [], force=True)
    with prefix_errors(path), atomic_path(path) as temporary_path:
        if suffix in _HDF5_SUFFIXES:
            opengm.write_factors(factors, temporary_path, group, existing_path=path)
        else:
            uai.write_factors(factors, temporary_path, is_logarithmic=suffix == ".lg")

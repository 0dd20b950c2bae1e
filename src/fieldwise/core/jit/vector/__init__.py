"""A portable SIMD vector for kernels: lowered to LLVM vector instructions.

A vector has a NumPy dtype and a number of lanes, both fixed at compile time, so a ``lanes``
argument is a literal, a global constant or a ``fieldwise.core.jit.static`` value. Vectors take
the ordinary arithmetic, bitwise and comparison operators, and ``vector[lane]`` with a constant
lane. A scalar operand is converted to the vector's dtype and repeated. Comparisons give vectors of
booleans, for ``where``, ``any_lane`` and the bitwise operators. Integers wrap around.

Loads and stores skip bounds checks, unless ``NUMBA_BOUNDSCHECK=1``.
"""

from fieldwise.core.jit.vector.access import (
    gather,
    get,
    load,
    local_array,
    prefetch,
    prefetch_to_write,
    put,
    store,
    tail,
)
from fieldwise.core.jit.vector.arithmetic import (
    astype,
    floor,
    fma,
    maximum,
    minimum,
    reinterpret,
    rint,
    sqrt,
    where,
)
from fieldwise.core.jit.vector.elementary import exp, log
from fieldwise.core.jit.vector.lanes import (
    any_lane,
    find_first_lane,
    full,
    lane_indices,
    reduce_max,
    reduce_min,
    reduce_sum,
    shuffle,
)
from fieldwise.core.jit.vector.type import Vector

__all__ = [
    "Vector",
    "any_lane",
    "astype",
    "exp",
    "find_first_lane",
    "floor",
    "fma",
    "full",
    "gather",
    "get",
    "lane_indices",
    "load",
    "local_array",
    "log",
    "maximum",
    "minimum",
    "prefetch",
    "prefetch_to_write",
    "put",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "reinterpret",
    "rint",
    "shuffle",
    "sqrt",
    "store",
    "tail",
    "where",
]

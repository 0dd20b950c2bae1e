"""The vector's Numba type, and how its values are held in LLVM."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

type Vector = Any
"""In annotations: a vector, which exists only inside compiled code."""

type Lowering = tuple[Any, Callable[..., Any]]
"""What an intrinsic returns for its argument types: a signature, and the code to emit."""

INDEX = ir.IntType(32)
_PART_LANES = 16
_MAX_LANES_PER_PART = 64


def intrinsic(typer: Callable[..., Lowering | None]) -> Callable[..., Any]:
    return extending.intrinsic(prefer_literal=True)(typer)


class VectorType(types.Type):  # type: ignore[misc]
    """``lanes`` values of ``dtype``, held as parts whose sizes are powers of two.

    LLVM splits such parts into registers well. It spills an odd width, such as 24, at each branch.
    """

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        if lanes <= _MAX_LANES_PER_PART and lanes.bit_count() == 1:
            self.parts = [lanes]
        else:
            full_part_count, remainder = divmod(lanes, _PART_LANES)
            self.parts = [_PART_LANES] * full_part_count + [
                size for size in (8, 4, 2, 1) if remainder & size
            ]
        self.starts = [sum(self.parts[:index]) for index in range(len(self.parts))]
        super().__init__(f"vector({dtype}, {lanes})")


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, models: Any, vector_type: VectorType) -> None:
        lane = models.lookup(vector_type.dtype).get_value_type()
        parts = [ir.VectorType(lane, size) for size in vector_type.parts]
        super().__init__(models, vector_type, ir.LiteralStructType(parts))


def get_dtype(like: Any) -> Any:
    """The element type of an array or vector, or of a scalar type such as ``np.float32``."""
    return getattr(like, "dtype", None) or types.unliteral(like)


def find_common_vector_type(*operands: Any) -> VectorType | None:
    """The one vector type among ``operands``, if all the others are scalars."""
    vectors = {
        vector_type
        for vector_type in operands
        if not isinstance(vector_type, types.Number | types.Boolean)
    }
    if len(vectors) == 1 and isinstance(vector_type := vectors.pop(), VectorType):
        return vector_type
    return None


def build_lane_constant(lanes: Iterable[int]) -> Any:
    """A constant vector of lane numbers, as shuffles take."""
    indices = list(lanes)
    return ir.Constant(ir.VectorType(INDEX, len(indices)), indices)


def split(
    context: Any, builder: Any, value: Any, value_type: Any, vector_type: VectorType
) -> list[Any]:
    """Return the LLVM parts of ``value``. A scalar is repeated to fill a ``vector_type``."""
    if isinstance(value_type, VectorType):
        return [builder.extract_value(value, index) for index in range(len(value_type.parts))]
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INDEX(0))
    return [
        builder.shuffle_vector(single, single, build_lane_constant([0] * size))
        for size in vector_type.parts
    ]


def join(builder: Any, parts: Sequence[Any]) -> Any:
    return cgutils.make_anonymous_struct(builder, parts)


def call_llvm(builder: Any, name: str, *arguments: Any) -> Any:
    """Call an LLVM intrinsic whose arguments and result are all one float vector type."""
    part = arguments[0].type
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(part, [part] * len(arguments)),
        f"llvm.{name}.v{part.count}{part.element.intrinsic_name}",
    )
    return builder.call(function, arguments)

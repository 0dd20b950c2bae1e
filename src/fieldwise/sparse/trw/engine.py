"""The interface between the TRW-S driver and the engines that pass messages."""

from typing import Protocol

from fieldwise.core.checks import Array
from fieldwise.sparse.trw.quantization import Quantization


class Messages(Protocol):
    """The integer messages that an engine holds after a backward pass."""

    @property
    def scale(self) -> float:
        """The integer that represents a cost of 1."""

    @property
    def order(self) -> Array:
        """The nodes from first to last, as int32."""

    @property
    def has_row_per_position(self) -> bool:
        """Whether the messages are those of the factor engine, rather than of a pairwise engine."""

    def to_array(self) -> Array:
        """Return the messages as one flat array, in a layout that no engine detail affects.

        For a pairwise engine, each edge of ``model.simple_graph`` has a row with as many entries as
        the larger label count of its nodes. The row begins with the message to the earlier node.
        For the factor engine, each position in ``model.factors.scopes`` has a row with an entry for
        each label of its node. That row is added to the node and subtracted from the factor.
        """


class Engine(Protocol):
    """Message passing on one model, in one fixed-point format."""

    @property
    def quantization(self) -> Quantization: ...

    def iterate(self, momentum: int) -> int:
        """Run a forward and a backward pass, and return the bound on the integer energy.

        The messages are first extrapolated by ``momentum`` sixteenths of their last change.
        """

    def decode_labels(self, run_icm: bool) -> Array:
        """Round the messages to a flat int32 labeling, which ``run_icm`` improves node by node."""

    def get_messages(self) -> Messages:
        """Return a view of the messages, which later iterations overwrite."""

    def load_messages(self, values: Array, scale: float) -> None:
        """Start from the result of ``Messages.to_array``, unless it is of another size."""

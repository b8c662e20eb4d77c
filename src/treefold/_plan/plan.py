"""A plan: the steps of a batch, with the rows that each reads and writes.

Each result of a step is a column, a tensor with a row per value. One that is only ever read whole
is handed to its readers as it is. Any other is stored in the one buffer for its type, and readers
gather their rows from there. Nothing changes a plan, so it can be kept, pickled and run again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from treefold._ir.arrays import Ints
from treefold._ir.signature import RowType


class Output(NamedTuple):
    """Values of one type that are wanted as one tensor."""

    type: RowType
    values: Ints


class Column(NamedTuple):
    number: int
    type: RowType
    rows: slice | None
    """Its place in the buffer, if it is stored. In a `recycled` plan, a part of `indices`."""


class Read(NamedTuple):
    """How to get one tensor, or several neighbouring ones such as a cell's two children.

    If `whole`, it is the only source itself. Otherwise it is rows of the type's buffer.
    """

    type: RowType
    whole: bool
    sources: list[int]
    """The columns that it touches."""
    indices: slice
    """The part of the plan's `indices` that has its rows."""
    sizes: list[int]
    """The rows of each tensor."""
    parts: list[list[int]]
    """The sources of each."""


class Step(NamedTuple):
    kind: int
    """Its place in the plan's `signatures`."""
    calls: slice
    """A part of the plan's `order`."""
    reads: list[Read]
    offsets: list[slice]
    """For each list, the part of the plan's `indices` that has the bounds of its groups."""
    results: list[Column]
    frees: Sequence[int] = ()
    """Columns outside the buffers that no later step reads."""


class Plan(NamedTuple):
    steps: list[Step]
    outputs: list[Read]
    signatures: list[int]
    """For each kind of step, its signature's number on the tape."""
    indices: Ints
    """Buffer rows and list offsets for all steps, so that one copy takes them to the device."""
    order: Ints
    """The calls, in the order of the steps."""
    examples: Ints
    """The example of each of those."""
    stores: list[Column]
    """Constants and earlier plans' results that must be stored before the first step."""
    buffer_sizes: dict[RowType, int]
    recycled: bool = False
    """Whether buffer rows are used more than once."""

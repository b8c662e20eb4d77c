"""A plan: the steps of a batch, with the rows that each reads and writes.

Each result of a step is a column, a tensor with a row per value. One that is only ever read whole
is handed to its readers as it is. Any other is stored in the one buffer for its type, and readers
gather their rows from there. A column whose type varies is never stored.

Nothing changes a plan, so it can be kept, pickled and run again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treefold._ir.arrays import Ints
from treefold._ir.signature import RowType, Slot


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
    pieces: Sequence["Read"] = ()
    """If its type or a source's varies, it is these joined: one for each buffer or such source."""
    order: Ints | None = None
    """Where in the joined pieces each of its rows is, unless they are in order."""


def simple_reads(reads: Sequence[Read]) -> Iterator[Read]:
    return (piece for read in reads for piece in read.pieces or [read])


class Kind(NamedTuple):
    """What some steps have in common."""

    signature: int
    """Its number on the tape."""
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    lists: int
    across_sizes: bool = False
    """Whether that signature stands for several of its family."""


class Step(NamedTuple):
    kind: int
    """Its place in the plan's `kinds`."""
    calls: slice
    """A part of the plan's `order`."""
    reads: list[Read]
    offsets: list[slice]
    """For each list, the part of the plan's `indices` that has the bounds of its groups."""
    results: list[Column]
    sizes: Any = None
    """As in a `Batch`."""
    frees: Sequence[int] = ()
    """Columns outside the buffers that no later step reads."""


class Plan(NamedTuple):
    steps: list[Step]
    outputs: list[Read]
    kinds: list[Kind]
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

"""A plan: the steps of a batch, with the rows that each reads and writes.

Each result of a step is a column, a tensor with a row per value. One that is only ever read whole
is handed to its readers as it is. Any other is stored in the one buffer for its type, and readers
gather their rows from there. A column whose type varies is never stored.

Nothing changes a plan, so it can be kept, pickled and run again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple, TypeVar

from treefold._ir.rows import RowType, Slot
from treefold._plan.flow import NO_VALUES, Values
from treefold._ragged.arrays import Bools, Ints, slices

Item = TypeVar("Item")
_AT_ONCE = 32  # items; more would set off the cycle collector


def records(step_type: type[Item], *fields: Iterable[object]) -> list[Item]:
    """Build named tuples from a column for each field, without a Python call for each tuple."""
    return list(map(tuple.__new__, repeat(step_type), zip(*fields, strict=False)))  # type: ignore[arg-type]


def parts_between(edges: Sequence[int], part: slice) -> Iterator[slice]:
    """Return a slice for each run between `edges`, for the runs that `part` selects."""
    return map(slice, edges[part], edges[part.start + 1 : part.stop + 1])


def grouped(items: Sequence[Item], edges: Ints, part: slice) -> Iterator[list[Item]]:
    """Return a list of items for each run between `edges`, for the runs that `part` selects."""
    own = edges[part.start : part.stop + 1]
    return map(list(items[own[0] : own[-1]]).__getitem__, slices(own - own[0]))


class OnDemand(Sequence[Item]):
    """A sequence whose items are made anew at each access, and which is pickled as a list.

    Objects for all the steps of a long chain would keep the cycle collector busy.
    """

    def __init__(self, make: Callable[[slice], Iterable[Item]], places: range) -> None:
        self._make, self._places = make, places

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Item]:
        start, stop = self._places.start, self._places.stop
        edges = [*range(start, stop, _AT_ONCE), stop]
        return chain.from_iterable(map(self._make, map(slice, edges, edges[1:])))

    def __getitem__(self, place: Any) -> Any:
        found = self._places[place]
        if isinstance(found, range):
            return OnDemand(self._make, found) if found.step == 1 else list(self)[place]
        return next(iter(self._make(slice(found, found + 1))))

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


class Output(NamedTuple):
    """Values of one type that are wanted as one tensor."""

    type: RowType
    values: Ints
    is_apart: bool = False
    """Whether each is wanted as a tensor of its own instead, in a list."""


class Column(NamedTuple):
    number: int
    type: RowType
    rows: slice | None
    """Its rows in the buffer, or None if not stored. In a `recycled` plan, a part of `indices`."""


class Read(NamedTuple):
    """How to get one tensor, or several neighbouring ones such as a cell's two children.

    If `whole`, it is the only source itself. Otherwise it is rows of the type's buffer.
    """

    type: RowType
    whole: bool
    sources: list[int]
    """The columns that it touches, tensor after tensor."""
    indices: slice
    """The part of the plan's `indices` that has its rows."""
    sizes: list[int]
    """The rows of each tensor."""
    counts: list[int]
    """The number of `sources` of each tensor."""
    pieces: Sequence["Read"] = ()
    """If its type or a source's varies, the reads to join: one per buffer or varying source."""
    order: Ints | None = None
    """Where in the joined pieces each of its rows is, unless they are in order."""

    @property
    def parts(self) -> list[list[int]]:
        """The sources of each tensor."""
        return [self.sources[a:b] for a, b in pairwise(accumulate(self.counts, initial=0))]


def simple_reads(reads: Sequence[Read]) -> Iterator[Read]:
    return (piece for read in reads for piece in read.pieces or [read])


class StepType(NamedTuple):
    """The signature and the types that several steps have in common."""

    signature: int
    """The signature's number on the tape."""
    arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    lists: int
    across_sizes: bool = False
    """Whether that signature stands for several of its family."""


class Step(NamedTuple):
    step_type: int
    """The index of its step type in the plan's `step_types`."""
    calls: slice
    """A part of the plan's `order`."""
    reads: list[Read]
    offsets: list[slice]
    """For each list, the part of the plan's `indices` that has the bounds of its groups."""
    results: list[Column]
    sizes: Ints | None = None
    """If its calls differ in size, a matrix with the sizes of each, as in `Batch.sizes`."""
    frees: Sequence[int] = ()
    """Columns outside the buffers that no later step reads."""


class Table(NamedTuple):
    """The steps as arrays, for compiled code. An array with one entry too many holds bounds."""

    step_types: Ints
    calls: Ints
    reads: Ints
    """The bounds of each step's reads, of which it has one for each argument."""
    read_edges: Ints
    """Where the rows of each read are in the plan's `indices`."""
    sources: Ints
    """The column of each of those rows."""
    lists: Ints
    list_starts: Ints
    """Where the offsets of each step's lists are in `indices`."""
    columns: Ints
    """The bounds of each step's result columns, counted from `first_column`."""
    places: Ints
    """Where the `rows` of each of those columns start."""
    sizes: Ints
    first_column: int
    is_plain: Bools
    """Whether all of a step's arguments come from buffers."""


class TableSteps(OnDemand[Step]):
    """The steps of a table whose arguments all come from buffers. Only the table is pickled."""

    def __init__(self, table: Table, step_types: Sequence[StepType]) -> None:
        super().__init__(partial(self._steps, table, step_types), range(len(table.step_types)))
        self._parts = table, step_types

    def __reduce__(self) -> tuple[object, ...]:
        return TableSteps, self._parts

    @classmethod
    def _steps(cls, table: Table, step_types: Sequence[StepType], part: slice) -> list[Step]:
        return [cls._step(table, step_types, place) for place in range(part.start, part.stop)]

    @staticmethod
    def _step(table: Table, step_types: Sequence[StepType], place: int) -> Step:
        step_type, calls = (
            step_types[table.step_types[place]],
            slice(*table.calls[place : place + 2].tolist()),
        )
        reads, results = [], []
        for read, (type, _) in enumerate(step_type.arguments, table.reads[place]):
            rows = slice(*table.read_edges[read : read + 2].tolist())
            sources = sorted(set(table.sources[rows].tolist()))
            reads.append(Read(type, False, sources, rows, [rows.stop - rows.start], [len(sources)]))
        for column, (type, _) in enumerate(step_type.results, table.columns.item(place)):
            rows = slice(start := table.places.item(column), start + table.sizes.item(column))
            results.append(Column(table.first_column + column, type, rows))
        starts = table.list_starts[table.lists[place] :][: step_type.lists].tolist()
        offsets = [slice(start, start + calls.stop - calls.start + 1) for start in starts]
        return Step(table.step_types.item(place), calls, reads, offsets, results)


class Plan(NamedTuple):
    steps: Sequence[Step]
    outputs: list[Read]
    step_types: list[StepType]
    indices: Ints
    """Buffer rows and list offsets for all steps, so that one copy takes them to the device."""
    order: Ints
    """The calls, in the order of the steps."""
    examples: Ints
    """The example of each call in `order`."""
    stores: list[Column]
    """Constants and earlier plans' results that must be stored before the first step."""
    buffer_sizes: dict[RowType, int]
    recycled: bool = False
    """Whether buffer rows are used more than once."""
    table: Table | None = None
    """The steps as arrays, if the layout `stores_all`."""
    operands: Values = NO_VALUES
    results: Values = NO_VALUES
    wanted: Sequence[Output] = ()
    """The values that `outputs` read."""
    is_uniform: bool = True
    """Whether each step is uniform (see `flow`), given that only `outputs` leave the batch."""

"""A trace: the operators that code for one example runs, with its sizes as formulas.

`Trace.results_for` says whether it holds for a call's sizes, and what that call gives. `Trace.run`
then runs any number of such calls, with each operator once for them all.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import starmap
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from treefold._device.transfers import Numbers
from treefold._ir.outcome import NeedsLoop
from treefold._ir.reason import Reason
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import Container as Nested
from treefold._ir.structure import Static, Structure, map_structure, parts_of, statics
from treefold._ragged.arrays import Ints
from treefold._ragged.forecast import Forecast, Request
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes, size_of
from treefold._torch.calls import Args, Func
from treefold._torch.symbols import NUMBER_ERRORS
from treefold._trace.nodes import (
    OWN,
    SHARED,
    Node,
    Ref,
    Values,
    bound,
    per_call,
    places_in,
    run_on_calls,
)

Sizes = Sequence[float]
"""One call's sizes, followed by its other numbers that may differ from call to call."""
AllSizes = tuple[float, ...] | Numbers
"""A tuple that holds for all the calls of a step, or a matrix with a row for each."""
Kernels = Callable[["Trace", "Values", Sequence[Shapes], int, Func], bool | None]
"""Runs a trace's nodes and returns True, or else leaves them to torch: with None, only for now."""
Alias = Callable[[Tensor], Tensor]
"""Gives the tensor to use in place of a weight that needs a gradient."""


class RanCompiled:
    """A journal entry: some nodes of a step ran as a kernel."""


class Prelude(NamedTuple):
    """The part of a trace that must run before the types of a call's results are known."""

    reads: Sequence["Trace"]
    """For each number that the code reads, a trace that goes on from the last and computes it."""
    kinds: Sequence[type]
    """Whether each of those is an `int` or a `float`."""
    rest: "Trace"
    """Goes on from the last read to the results."""
    decisions: Sequence[int]
    """Masks and indices that it computes from floats. Rounding could change them, so a run that
    starts afresh is given them as its last arguments."""
    first_number: int
    """Where among a call's sizes those of the decisions go: after those of the other arguments."""
    reason: Reason
    """The first read."""

    needs: frozenset[int]
    """The values that the reads take, among them some of the arguments."""
    work: int


_NOTHING = Static(None)
_SCALARS = int, float, bool, str, type(None)
_PRODUCTS = ("linear", "matmul")
_PICKS = "select", "slice", "index", "index_select", "narrow"


class Carrier(Protocol):
    """What a trace needs of `Carried`, which is a layer above."""

    def slots(self, numbers: Sequence[int]) -> list[int]: ...

    def variant(self, values: Values, shapes: Sequence[Shapes], count: int) -> "Trace | None": ...


@dataclass(eq=False)
class Trace:
    """A list of nodes over numbered values: the stacked arguments, the shared ones, all others.

    If the code reads values, each number that it reads is one more of a call's sizes. `prelude`
    says how those are computed.
    """

    nodes: list[Node]
    constants: list[Any]
    """An item for each value, which is None unless it is a tensor that the code came by itself."""
    shapes: list[tuple[int | Ref, ...]]
    numbers: list[int]
    """The values that are sizes or other numbers."""
    kinds: list[type]
    """Whether each of a call's sizes is an `int` or a `float`."""
    evaluate: Callable[..., Sizes]
    """Computes the values at `numbers` from one call's sizes."""
    given: list[int] | None
    """Where among the sizes each of those numbers is, unless some must be computed."""
    guarded: Callable[..., Sizes | None]
    """Computes the results' sizes and numbers from one call's sizes, or None if a guard fails."""
    outputs: list[int]
    """The results' tensors, then the new values of the arguments that are written to."""
    own: Container[int] = ()
    """The values that nodes read, and that are not shared by all calls."""
    results: Structure = _NOTHING
    """The structure of the results, with the sample's sizes."""
    overwrites: tuple[int, ...] = ()
    groups: tuple[int, ...] = ()
    """Which results went through `td.ragged`."""
    singly: Sequence[Reason] = ()
    """A reason for each node that has no batched form."""
    pins: Callable[..., Sizes | None] = lambda *_: ()
    """Computes, from one call's sizes, the sizes that the code needed as plain numbers."""
    pinned: Sequence[tuple[float, Reason]] = ()
    """Each pinned size's value in the sample, and why it was needed."""
    run_nodes: Callable[..., None] = lambda *_: None
    """`Stretches.run` for the nodes."""
    carried: Carrier | None = None
    prelude: "Prelude | None" = None
    torch_calls: int = 1
    """How many torch calls the code makes."""
    asks_attributes: bool = False
    """Whether the code looks for an attribute on a tensor, which the sample did not have."""
    differentiates: bool = False
    """Whether the code takes gradients itself."""
    data: Sequence[int] = ()
    """The arguments that must need no gradient, or else the code would add to that of weights."""
    has_empty: bool = False
    """Whether any of the sample's tensors is empty, so that it holds for few other calls."""
    tests_identity: bool = False
    """Whether it has an `is`, which could tell an argument that is one of the model's tensors."""
    python_calls: int = 0
    """How many calls of the user's and of libraries' Python functions the code makes."""
    forecast: Forecast = field(default_factory=Forecast)

    @property
    def is_particular(self) -> bool:
        """Whether its calls' tensors need a look by `tells_from_sample`."""
        return self.asks_attributes or self.tests_identity

    def tells_from_sample(self, tensors: Sequence[Tensor], held: Container[int]) -> str:
        """Say how the code could tell any of these from a fresh tensor, or return "".

        `held` has the ids of the objects that the code can reach by itself.
        """
        if self.asks_attributes and any(map(vars, tensors)):
            return "reads a tensor's attribute"
        is_held = self.tests_identity and any(id(x) in held for x in tensors if type(x) is Tensor)
        return "may test which tensor it is given" * is_held

    @cached_property
    def size_places(self) -> list[int]:
        """The places of the sizes in what `check` gives. The others hold the results' numbers."""
        are_sizes: list[bool] = []
        for x in parts_of(self.results):
            is_number = type(x) is Static and type(x.value) in (int, float, bool)
            are_sizes += [True] * len(x.type.shape) if type(x) is Slot else [False] * is_number
        return [place for place, x in enumerate(are_sizes) if x]

    @cached_property
    def returns_objects(self) -> bool:
        """Whether its results have any object that may lead to the model."""
        return any(type(x) not in _SCALARS for x in statics(self.results))

    @cached_property
    def without_objects(self) -> "Trace":
        """A copy whose results have only the tensors and the numbers."""
        parts = [
            x for x in parts_of(self.results) if type(x) is not Static or type(x.value) in _SCALARS
        ]
        return replace(self, results=Nested(tuple, tuple(parts)))

    @cached_property
    def has_numbers(self) -> bool:
        """Whether there are Python numbers among its results."""
        return any(type(x) in (int, float, bool) for x in statics(self.results))

    @cached_property
    def only_indexed(self) -> frozenset[int]:
        """The values that nodes take only parts of."""
        uses = [(place, x.name in _PICKS) for x in self.nodes for place in places_in(x.args[:1])]
        others = {place for x in self.nodes for place in places_in(x.args[1:])}
        return frozenset({x for x, _ in uses} - {x for x, picks in uses if not picks} - others)

    @cached_property
    def weight_sizes(self) -> list[int]:
        """How many elements each weight has that it multiplies by, and is not given."""
        nodes = [x for x in self.nodes if x.work > 0 and x.name not in (*_PICKS, "embedding")]
        weights = [self.constants[place] for x in nodes for place in places_in(x.args)]
        return [x.numel() for x in weights if x is not None]

    @cached_property
    def operators(self) -> int:
        """How many small operators take as long to call as its nodes do."""
        return sum(x.operators for x in self.nodes)

    @cached_property
    def work(self) -> int:
        """About how many multiplications one call takes."""
        return sum(x.work for x in self.nodes)

    @cached_property
    def size(self) -> int:
        """About how many numbers one call makes."""
        return sum(x.size for x in self.nodes if x.depends != SHARED)

    @cached_property
    def _largest(self) -> Node | None:
        own = [x for x in self.nodes if x.depends != SHARED and x.size]
        return max(own, key=lambda x: x.size, default=None)

    def largest_in(self, shapes: Sequence[Shapes]) -> Shapes | None:
        """Return the shapes that a step has for the sample's largest tensor."""
        return shapes[self._largest.result_shapes[0]] if self._largest else None

    def samples_in(self, shapes: Sequence[Shapes]) -> float:
        """Tell about how many calls like the sample make as many numbers as a step does."""
        if (node := self._largest) is None:
            return 0
        results = [shapes[place] for place in node.result_shapes]
        return sum([x.numel for x in results]) / node.size

    def largest_product(self, sizes: Ints) -> Ints:
        """Count each call's elements in the matrix product whose result is the largest."""
        numbers = dict(zip(self.numbers, self._numbers(sizes)[1], strict=True))
        places = {x.shapes for x in self.nodes if x.name in _PRODUCTS and x.depends == OWN}
        shapes = [bound(self.shapes[x], numbers) for x in places]  # type: ignore[arg-type, index]
        ones = np.ones(len(sizes), np.int64)
        return max([math.prod(x, start=ones) for x in shapes], key=np.sum, default=ones)

    def check(self, sizes: Sizes) -> Sequence[Any] | None:
        """Return the sizes and numbers of a call's results, or None if its sizes fail a guard."""
        try:
            return self.guarded(*sizes)
        except NUMBER_ERRORS:
            return None

    def check_all(self, calls: Sequence[Sizes]) -> list[Sequence[Any] | None]:
        """Return what `check` gives for each of several calls."""
        try:
            return list(starmap(self.guarded, calls))
        except NUMBER_ERRORS:
            return list(map(self.check, calls))

    def results_for(self, sizes: Sizes) -> Structure | None:
        """Return the structure of a call's results, or None if its sizes fail a guard."""
        if (found := self.check(sizes)) is None:
            return None
        if type(self.results) is Slot:
            return Slot(RowType(tuple(found), self.results.type.dtype))
        remaining = iter(found)

        def leaf(x: Any) -> Structure:
            if type(x) is Slot:
                return Slot(RowType(tuple([next(remaining) for _ in x.type.shape]), x.type.dtype))
            return Static(next(remaining)) if type(x.value) in (int, float, bool) else x

        return map_structure(leaf, self.results)

    def broken_pin(self, sizes: Sizes) -> Reason | None:
        """Return why the code needed a size as a plain number, if this call differs in it."""
        if self.prelude:
            return self.prelude.reads[0].broken_pin(sizes)
        try:
            found = self.pins(*sizes) or ()
        except NUMBER_ERRORS:
            return None
        return next((why for x, (y, why) in zip(found, self.pinned, strict=True) if x != y), None)

    def run(
        self,
        count: int,
        device: torch.device,
        arguments: Sequence[Jagged],
        shared: Sequence[Tensor],
        sizes: AllSizes,
        kernels: Kernels | None = None,
        alias: Alias | None = None,
    ) -> list[Jagged]:
        """Run `count` calls together."""
        values = self.start(count, arguments, shared, alias)
        return self.resume(values, count, device, sizes, kernels)

    def start(
        self,
        count: int,
        arguments: Sequence[Jagged | None],
        shared: Sequence[Tensor],
        alias: Alias | None = None,
    ) -> Values:
        """Return the values that a run starts from."""
        values = self.constants.copy()
        own = [_alone(x) if x and count == 1 else x for x in arguments]
        for place in reversed(self.prelude.decisions) if self.prelude else ():
            values[place] = own.pop()
        values[: len(own) + len(shared)] = *own, *shared
        if self.data and any(getattr(values[x], "requires_grad", False) for x in self.data):
            raise NeedsLoop("an example takes a gradient through an argument that has a graph")
        for place in (*self._captured, *range(len(own), len(own) + len(shared))) if alias else ():
            if values[place].requires_grad:
                values[place] = alias(values[place])  # type: ignore[misc]
        return values

    @cached_property
    def _captured(self) -> list[int]:
        return [place for place, x in enumerate(self.constants) if x is not None]

    def resume(
        self,
        values: Values,
        count: int,
        device: torch.device,
        sizes: AllSizes,
        kernels: Kernels | None = None,
    ) -> list[Jagged]:
        """Run the nodes on these values, add theirs, and return the outputs."""
        given, numbers = self._numbers(sizes)
        for place, number in zip(self.numbers, numbers, strict=True):
            values[place] = size_of(number)
        shapes = [Shapes(count, bound(shape, values), device) for shape in self.shapes]
        run = partial(run_on_calls, shapes)
        if device.type == "cpu":
            trace = (self.carried and self.carried.variant(values, shapes, count)) or self
            if not (kernels and kernels(trace, values, shapes, count, run)):
                trace.run_nodes(run, values, shapes, count)
        else:
            with self.forecast.noting(self._sizes_first(given, numbers)):
                self.run_nodes(run, values, shapes, count)
        return [per_call(values[place], count) for place in self.outputs]

    def requests(self, sizes: AllSizes) -> Iterable[Request]:
        """Return the index tensors that `run` will probably want on a device."""
        if not self.forecast:
            return ()
        return self.forecast.requests(self._sizes_first(*self._numbers(sizes)))

    def _sizes_first(self, given: Args, numbers: Args) -> list[object]:
        """Put sizes first, lest a forecast take one for an equal argument that may grow huge."""
        sizes = {place for shape in self.shapes for place in places_in(shape)}
        pairs = zip(self.numbers, numbers, strict=True)
        return [*[x for place, x in pairs if place in sizes], *given, *numbers]

    def _numbers(self, sizes: AllSizes) -> tuple[Args, Args]:
        """Return the calls' sizes, and the numbers that follow from them: arrays if they vary."""
        if isinstance(sizes, tuple):
            return sizes, self.evaluate(*sizes[: len(self.kinds)])
        same, first = (sizes == sizes[0]).all(0).tolist(), sizes[0].tolist()
        given: list[object] = [
            kind(first[i]) if same[i] else sizes[:, i].astype(kind)
            for i, kind in enumerate(self.kinds)
        ]
        if self.given is not None:
            return given, [given[place] for place in self.given]
        # NumPy's arithmetic is not Python's: its integers wrap, and it divides them as floats.
        columns = [x.tolist() if type(x) is np.ndarray else [x] * len(sizes) for x in given]
        found = zip(*map(self.evaluate, *columns), strict=True)
        return given, [_as_array(x) for x in found]


def _alone(x: Jagged) -> Tensor:
    return x.parts()[0] if x.is_apart else x.rows.squeeze(0)


def _as_array(numbers: Sequence[float]) -> object:
    """Return an array of the calls' numbers, or one number if they are the same integer."""
    kind = type(numbers[0])
    is_same = kind is not float and numbers.count(numbers[0]) == len(numbers)
    return numbers[0] if is_same else np.array(numbers, kind)

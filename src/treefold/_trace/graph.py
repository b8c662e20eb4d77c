"""Collect a trace's nodes while its code runs on `Tracer`s.

A tracer has symbolic sizes, and holds the real tensor that it has in one sample. Rules add nodes
with `emit`. No node changes a tensor: a write points the tracer at a new value, and its views are
taken again when they are next used.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from treefold._ir.containers import leaves, map_leaves
from treefold._ir.pattern import is_erasable
from treefold._ir.reason import Cause, Reason
from treefold._torch.calls import Args, Func, Kwargs, Operator
from treefold._torch.facts import facts
from treefold._torch.frames import knows_symbols, users_line
from treefold._torch.internals import (
    NO_TORCH_FUNCTION,
    SET_REQUIRES_GRAD,
    shares_memory,
    tensor_without_storage,
    without_dispatch_modes,
    without_function_modes,
)
from treefold._torch.mode import Autocast, autocasting
from treefold._torch.symbols import SYMBOLIC, Symbol, Symbols, hint, name_of, pinned, simplified
from treefold._trace.nodes import OWN, SHARED, SIZED, Node, Ref, Refs, operators_in
from treefold._trace.trace import Trace

_DOUBTFUL = "writes to a tensor that is a view in some calls and a copy in others,"
Shape = Sequence[int | Symbol]


class Untraceable(Exception):
    """Code cannot be traced. The arguments are those of its `Reason`."""

    def __init__(self, what: str, cause: Cause = Cause.OTHER, line: str = "") -> None:
        super().__init__(what, cause, line)
        self.reason = Reason(cause, what, line)

    def __str__(self) -> str:
        return str(self.reason)


class NeedsNumbers(BaseException):
    """Code reads a value, and the sample has only filler. The code's `except` must not see this."""


class Retry(BaseException):
    """The trace must start again, with what this try has found out."""


class Tracer(Tensor):
    sample: Tensor
    symbols: Symbols
    place: int
    depends: int
    writes = 0
    """How many writes to its memory its value includes."""
    source: "Tracer | None" = None
    """The tracer that this one is a view of."""
    again: Callable[[], "Tracer"]
    """Takes that view anew."""
    write_back: Callable[[Tensor, Tensor], Tensor] | None = None
    """Computes the source's new value from the source and this view's new value."""
    renewed: Callable[[Tensor], "Tracer"] | None = None
    """If the code has made it a leaf of autograd's graph, makes a new value one too."""
    has_known_strides = False
    """Whether in every call it is contiguous, or has the sample's strides."""
    twins: "list[weakref.ref[Tracer]] | None" = None
    """The tensors, itself among them, that in some calls share memory and in others do not."""
    is_doubtful = False
    """Whether one of its twins has been written to."""

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        """Let a tracer that outlives its trace act as its sample."""
        samples, options = map_leaves(sample_of, (args, kwargs or {}))
        return op(*samples, **options)

    @property
    def requires_grad(self) -> bool:
        """Refuse the trace, unless the code has asked for that itself. Calls may differ in it."""
        if active.graph and not self.renewed:
            active.graph.refuse("asks for a tensor's requires_grad")
        return bool(self.renewed)

    @requires_grad.setter
    def requires_grad(self, is_on: bool) -> None:
        SET_REQUIRES_GRAD(self, is_on)

    @property
    def _is_param(self) -> bool:  # type: ignore[override]
        """Answer `isinstance(x, nn.Parameter)`. Only the user's code may take a tracer for one."""
        return isinstance(self.sample, nn.Parameter) and not knows_symbols(sys._getframe(2))

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        """Refuse the trace, unless torch asks, as it does for each overload that does not fit."""
        if active.graph and not active.graph.operator:
            active.graph.refuse("reads a value", Cause.READ)
        return "<tracer>" if active.graph else repr(self.sample)

    def __getattr__(self, name: str) -> NoReturn:
        """Note that the code looks for an attribute, which the tensor of another call may have."""
        if active.graph and not knows_symbols(sys._getframe(1)):
            active.graph.asks_attributes = True
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    @property
    def root(self) -> "Tracer":
        return self if self.source is None else self.source.root


def sample_of(x: Any) -> Any:
    """Replace tracers and symbols by their values in the sample, in lists too."""
    if type(x) is Tracer:
        return x.sample
    return list(map(sample_of, x)) if type(x) in (list, tuple, torch.Size) else hint(x)


@contextmanager
def on_samples(autocast: Autocast = (), grad: bool = False) -> Iterator[None]:
    """Run a block in which operators work on real tensors, and add no node.

    Autograd is off there, unless it is to be on for `grad`.
    """
    with without_dispatch_modes(), ExitStack() as stack:
        if autocast or grad:
            # Autograd's kernels take an operator apart. Without them it could reach another
            # dispatch mode whole, and inside that autocast is off.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(without_function_modes())
            stack.enter_context(autocasting(autocast, cache=False))
        yield


class ValueRead(NamedTuple):
    """A number that the code has read."""

    symbol: Symbol
    trace: Trace
    """Has the guards and the formulas from before the read. It gets its nodes at the end."""
    line: str


class Graph:
    def __init__(
        self, device: torch.device, is_torch_call: bool, is_real: bool, draws: bool
    ) -> None:
        """Start a graph. `draws` tells whether the code's plain run drew any random number."""
        self._is_real, self._draws, self._is_own = is_real, draws, False
        self.device, self.symbols, self.is_torch_call = device, Symbols(), is_torch_call
        self.nodes: list[Node] = []
        self.constants: list[Tensor | None] = []
        self.numbers: dict[str, tuple[int, Symbol]] = {}
        self.shapes: dict[tuple[int | Ref, ...], int] = {}
        self.captured: dict[int, Tracer] = {}
        self._inputs: list[Tracer] = []
        self.made: list[weakref.ref[Tracer]] = []
        self.operator, self.facts, self.is_random = "", facts(None), False
        """These describe the ATen operator whose rule is running."""
        self.autocast: Autocast = ()
        """The autocast under which the operator's nodes must run."""
        self.moves_draws = False
        """Whether numbers that the code draws on the host are drawn on the device instead."""
        self.suits_empty = False
        """Whether that rule is right for empty tensors and others alike."""
        self.must_retry = self.asks_attributes = self.has_empty = False
        self.kinds: list[type] = []
        """Whether each of a call's sizes so far is an `int` or a `float`."""
        self.reads: dict[int, ValueRead] = {}
        """The numbers that the code has read, by the place of their tensors."""
        self.from_numbers: dict[int, list[int]] = {}
        """For the place of a tensor that was made of numbers on a device, those numbers."""
        self.inexact: set[int] = set()
        """The places of the floating-point values that nodes compute."""
        self.ranks: dict[int, int] = {}
        self._own: set[int] = set()
        self.obstacle: Untraceable | None = None
        """The first refusal, which is kept in case the code catches it."""
        self.differentiates = False
        """Whether the code takes gradients itself. The samples are then in autograd's graph."""
        self.own_weights: dict[int, Tensor] = {}
        """By id, the weights that each call has a copy of, which is made by `own_copy`."""
        self.own_copy: Callable[[Tracer], Tracer] = lambda x: x
        self.anchors: dict[int, int] = {}
        """For the place of a value that is differentiated by, that of its anchor."""
        self.data: set[int] = set()
        """Places of values, among which no argument may need a gradient."""
        self.later: list[Callable[[], None]] = []
        """Work on nodes that needs autograd, and so waits until the code has run."""

    def refuse(self, what: str, cause: Cause = Cause.OTHER) -> NoReturn:
        self.obstacle = self.obstacle or Untraceable(what, cause, users_line())
        raise Untraceable(*self.obstacle.args)

    @contextmanager
    def emitting(self, operator: str) -> Iterator[None]:
        """Open a block that adds nodes for something that is no ATen operator, for each call."""
        before = self.operator, self.facts, self.is_random, self.suits_empty
        self.operator, self.facts, self.is_random, self.suits_empty = (
            operator,
            facts(None),
            False,
            False,
        )
        try:
            with on_samples():
                self._is_own = True
                yield
        finally:
            self._is_own = False
            self.operator, self.facts, self.is_random, self.suits_empty = before

    def symbol(self, value: float, is_size: bool = True) -> Symbol:
        """Return the symbol for the next of a call's sizes."""
        self.kinds.append(type(value))
        return self.symbols.input(value, is_size)

    def read(self, x: Tensor, is_size: bool = False) -> Symbol:
        """Return a symbol for the one number in a tensor. A `bool` becomes an integer."""
        own: Tracer = self.current(x)
        if own.place not in self.reads:
            if self.is_torch_call or own.dtype.is_complex:
                self.refuse("reads a value", Cause.READ)
            if not self._is_real:
                raise NeedsNumbers
            require(own.numel() == 1)
            with on_samples():
                value = own.sample.item() + 0
            if not is_erasable(value, floats=True):
                self.refuse(f"reads the value {value}", Cause.READ)
            trace = self.trace([own.place], [])
            self.reads[own.place] = ValueRead(self.symbol(value, is_size), trace, users_line())
        return self.reads[own.place].symbol

    def trace(self, outputs: list[int], wanted: Sequence[Symbol | float]) -> Trace:
        """Return a trace with the guards so far and no nodes. Its check gives the `wanted`."""
        symbols, numbers = self.symbols, [x for _, x in self.numbers.values()]
        return Trace(
            nodes=[],
            constants=self.constants,
            shapes=list(self.shapes),
            numbers=[place for place, _ in self.numbers.values()],
            kinds=self.kinds.copy(),
            evaluate=symbols.compile(numbers, guarded=False),
            given=symbols.places(numbers),
            guarded=symbols.compile(wanted, guarded=True),
            outputs=outputs,
            own=self._own,
            pins=symbols.compile([pin.size for pin in symbols.pins], guarded=False),
            pinned=[(x.value, Reason(Cause.FIXED_SIZE, x.reason, x.line)) for x in symbols.pins],
            asks_attributes=self.asks_attributes,
            has_empty=self.has_empty,
            differentiates=self.differentiates,
            data=[place for place in range(len(self._inputs)) if place in self.data],
        )

    def tracer(self, sample: Tensor, shape: Shape, depends: int) -> Tracer:
        """Return a tracer for a new value of the trace."""
        if sample.layout != torch.strided or sample.is_nested:
            self.refuse("uses a sparse or nested tensor")
        if not (self.suits_empty and sample.numel()):
            guard_emptiness(shape)
        self.has_empty |= not sample.numel()
        sizes, strides = list(map(simplified, shape)), [1] * len(shape)
        with without_dispatch_modes(), self.symbols.unguarded():
            x: Tracer = tensor_without_storage(
                Tracer, sizes, strides, dtype=sample.dtype, device=sample.device
            )
        x.sample, x.place, x.depends = sample, len(self.constants), depends
        x.symbols, x.has_known_strides = self.symbols, depends == SHARED
        self.constants.append(None)
        self.made.append(weakref.ref(x))
        return x

    def set_inputs(self, tracers: Sequence[Tracer]) -> None:
        """Number the arguments' tracers, which are all the values so far, in this order."""
        for place, x in enumerate(tracers):
            x.place = place
        self._inputs = list(tracers)

    def is_input(self, x: object) -> bool:
        """Tell whether a tracer is an argument, or a tensor that existed before the code ran."""
        return any(x is y for y in (*self._inputs, *self.captured.values()))

    def close(self) -> None:
        """Let go of all tracers."""
        self._inputs, self.captured, self.reads = [], {}, {}
        vars(self).pop("own_copy")
        self.symbols.close()

    def current(self, x: Any) -> Any:
        """Return an argument with a tracer for each tensor, and with views brought up to date."""
        if type(x) in (list, tuple):
            return list(map(self.current, x))
        if type(x) is Tracer:
            if x.symbols is not self.symbols:
                return self.current(x.sample)  # of another trace
            if x.root.is_doubtful:
                self.refuse(_DOUBTFUL)
            if x.source is not None and x.writes != x.root.writes:
                self.point(x, x.again())
            return x
        if not isinstance(x, Tensor):
            return simplified(x)
        if type(x) not in (Tensor, nn.Parameter):
            self.refuse(
                f"uses a {type(x).__name__} that is not among its arguments", Cause.CHANGING_STATE
            )
        if id(x) not in self.captured:
            self.captured[id(x)] = self.tracer(x, x.shape, SHARED)
            self.constants[-1] = x
            if id(x) in self.own_weights:
                self.captured[id(x)] = self.own_copy(self.captured[id(x)])
        return self.captured[id(x)]

    def may_alias(self, result: Tracer, x: Tracer) -> None:
        """Note that `result` is a view of `x` or a copy, as a call's strides and sizes decide.

        It is traced as a copy. After a write to one of the two, the trace is refused if the other
        is an input or is used again.
        """
        twins = x.root.twins = x.root.twins or [weakref.ref(x.root)]
        twins.append(weakref.ref(result))
        result.source, result.writes, result.twins = None, 0, twins

    def note_write(self, root: Tracer) -> None:
        for x in _other_twins(root):
            if self.is_input(x):
                self.refuse(_DOUBTFUL)
            x.is_doubtful = True

    def require_known_aliases(self, outputs: Sequence[Tracer]) -> None:
        """Refuse results that only sometimes share memory, since the caller may write to them."""
        roots = {id(x.root): x.root for x in outputs}
        if any(id(x) in roots or self.is_input(x) for y in roots.values() for x in _other_twins(y)):
            self.refuse("returns a tensor that is a view in some calls and a copy in others,")

    def point(self, x: Tracer, new: Tracer) -> None:
        x.sample, x.place, x.depends, x.writes = new.sample, new.place, new.depends, x.root.writes

    def reference(self, x: object) -> Any:
        """Return an argument as a node holds it, with a `Ref` for each tracer and symbol."""
        if type(x) is Tracer:
            return Ref(x.place)
        if isinstance(x, SYMBOLIC):
            if (name := name_of(x)) not in self.numbers:
                self.numbers[name] = len(self.constants), x
                self.constants.append(None)
            return Ref(self.numbers[name][0])
        items = list(map(self.reference, x)) if type(x) is list else ()
        return Refs(items) if any(type(item) in (Ref, Refs) for item in items) else x

    def add(
        self, op: Func, run: Func, shapes: list[Any], each: bool, args: Args, kwargs: Kwargs
    ) -> Tracer | list[Tracer]:
        """Add a node, and return its results. `shapes` is one shape for all, or one for `each`."""
        args, kwargs = self.current(tuple(args)), {k: pinned(x) for k, x in kwargs.items()}
        if any(isinstance(x, Tensor | torch.Generator) for x in kwargs.values()):
            self.refuse(f"gives {self.operator} a tensor or generator by keyword", Cause.NO_RULE)
        with on_samples(self.autocast, self.differentiates and torch.is_grad_enabled()):
            result: Any = op(*sample_of(args), **kwargs)
        samples = [result] if isinstance(result, Tensor) else list(result)
        own = shapes if each else [shapes] * len(samples)
        for x, shape in zip(samples, own, strict=True):
            if x.device != self.device:
                self.refuse("uses another device")
            if list(x.shape) != list(map(hint, shape)):
                self.refuse(
                    f"calls {self.operator} in a way whose shape is not foreseen", Cause.NO_RULE
                )
        depends = OWN if self.is_random or self._is_own else _depends(args)
        results = [self.tracer(x, shape, depends) for x, shape in zip(samples, own, strict=True)]
        places = list(map(self.place_of_shape, own if each else [shapes]))
        node = Node(
            *(self.operator, users_line(), op, run, tuple(map(self.reference, args)), kwargs),
            *([x.place for x in results], places if each else places[0], depends),
            *(torch.is_grad_enabled(), self.autocast),
        )
        node.is_random, node.work = self.is_random and self._draws, self._work(args, samples)
        node.dtypes, node.size = [x.dtype for x in samples], sum(x.numel() for x in samples)
        node.operators = operators_in(node.name, samples)
        self.nodes.append(node)
        self._own.update(x.place for x in leaves(args) if type(x) is Tracer and x.depends != SHARED)
        for x in results:
            self.ranks[x.place] = x.sample.dim()
            if x.sample.is_floating_point() or x.sample.is_complex():
                self.inexact.add(x.place)
        source = args[0] if args else None
        is_contiguous = self.facts.gives_contiguous or (
            not self.facts.changes_strides
            and all(
                x.has_known_strides and x.sample.is_contiguous()
                for x in leaves(args)
                if type(x) is Tracer
            )
        )
        for place, x in enumerate(results):
            x.has_known_strides |= is_contiguous and x.sample.is_contiguous()
            if type(source) is Tracer and shares_memory(x.sample, source.sample):
                x.source, x.writes = source, source.root.writes
                x.again = partial(
                    _view_again, node.grad, place, op, run, shapes, each, args, kwargs
                )
        return results[0] if isinstance(result, Tensor) else results

    def _work(self, args: Args, results: Sequence[Tensor]) -> int:
        weights = [x.sample for x in args if type(x) is Tracer and x.depends == SHARED]
        inner = [x.numel() // len(x) for x in weights if x.dim() > 1 and x.numel()]
        multiplies = self.facts.takes_weights and not self.facts.checks_values
        return sum(x.numel() for x in results) * (max(inner, default=1) if multiplies else 1)

    def place_of_shape(self, shape: Shape) -> int:
        key = tuple([self.reference(simplified(x)) for x in shape])
        return self.shapes.setdefault(key, len(self.shapes))


def guard_emptiness(shape: Shape) -> None:
    """Keep calls whose tensor is empty apart from others, as operators take short cuts for it."""
    for size in shape:
        bool(size == 0)


def _other_twins(root: Tracer) -> list[Tracer]:
    return [x for ref in root.twins or () if (x := ref()) is not None and x is not root]


def _view_again(grad: bool, place: int, *node: Any) -> Tracer:
    with torch.set_grad_enabled(grad):
        result = current_graph().add(*node)
    return result if isinstance(result, Tensor) else result[place]


def _depends(x: object) -> int:
    if type(x) is list:
        return max(map(_depends, x), default=SHARED)
    return x.depends if type(x) is Tracer else SIZED if isinstance(x, SYMBOLIC) else SHARED


class _Active(threading.local):
    graph: Graph | None = None


active = _Active()


def current_graph() -> Graph:
    assert active.graph is not None
    return active.graph


def emit(op: Func, run: Func, shape: Any, *args: object, **kwargs: object) -> Any:
    """Add a node whose results all have this shape, and return them. `Node` has the rest."""
    return current_graph().add(op, run, list(shape), False, args, kwargs)


def emit_each(op: Func, run: Func, shapes: Any, *args: object, **kwargs: object) -> Any:
    """Add a node with a shape for each of its results, and return them."""
    return current_graph().add(op, run, list(map(list, shapes)), True, args, kwargs)


def require(condition: object) -> None:
    """Guard what an operator needs of sizes. A call that fails this gets torch's own error."""
    if not condition:
        current_graph().refuse(f"calls {current_graph().operator} with sizes that do not fit")


def require_indices(x: Tensor, size: int, ignored: int | None = None) -> None:
    """Guard that indices are in range if they are known, since a device's kernel would assert."""
    graph = current_graph()
    for number in graph.from_numbers.get(graph.current(x).place, ()):
        require((number >= 0 and number < size) or number == ignored)


def is_shared(*tensors: object) -> bool:
    """Tell whether each of these tensors is None, or follows from weights alone."""
    return all(x is None or current_graph().current(x).depends == SHARED for x in tensors)


def with_put(view: Any, put: Callable[[Tensor, Tensor], Tensor]) -> Any:
    """Set a view's `write_back`, by which a write to it reaches its source. Return the view."""
    view.write_back = put
    return view

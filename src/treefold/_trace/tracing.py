"""Make a `Trace` of code for one example, by running it on tracers for one sample call.

The code runs once as it is, too. A trace whose torch calls or results differ from that run's is
refused.
"""

import builtins
import gc
import sys
import threading
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treefold._device.random_state import RandomState
from treefold._ir.containers import join, leaves
from treefold._ir.outcome import TRACE, Outcome, find_views
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType, Slot
from treefold._ir.structure import (
    Container,
    Static,
    Structure,
    build,
    is_plain,
    map_structure,
    statics,
    structure_of,
)
from treefold._ragged.ragged import as_group, is_group
from treefold._torch.calls import Func
from treefold._torch.compare import close
from treefold._torch.frames import line_of
from treefold._torch.internals import dispatching_to
from treefold._torch.interrupts import holding_interrupts
from treefold._torch.numbers import as_number
from treefold._torch.symbols import SYMBOLIC, Symbol, hint, pinned, simplified
from treefold._trace.dispatch import Dispatcher, singly
from treefold._trace.functions import AutogradBarrier, FunctionRules
from treefold._trace.graph import Graph, Tracer, Untraceable, active, sample_of
from treefold._trace.rules.attention import fuse_attention
from treefold._trace.rules.recurrent import drop_unused_states
from treefold._trace.trace import OWN, SHARED, Node, Trace, places_in
from treefold._trace.transcript import Transcript
from treefold._trace.vectorise import tensors_in
from treefold._tuning import counts


class Number(NamedTuple):
    """A leaf of a call's structure: a Python number that may differ from call to call."""

    value: float


@holding_interrupts()
def trace(
    function: Func,
    structure: Structure,
    rows: Sequence[Tensor],
    device: torch.device,
    is_torch_call: bool = False,
) -> tuple[Trace, Outcome]:
    """Trace a call with these stacked arguments, and return the trace and the call's outcome.

    A trace's sizes are those of the rows and then the `Number`s, in the structure's order. Raises
    `Untraceable`, or whatever the code itself raises for this call. Torch's own functions are
    written for symbols, so of those only the results are compared.
    """
    counts.traces += 1
    start = RandomState.capture(device)
    plain = None if is_torch_call else Transcript()
    with AutogradBarrier():
        outcome, expected = _plain_run(function, structure, rows, plain)
    end = RandomState.capture(device)
    if end[:2] != start[:2]:
        raise Untraceable("draws random numbers with Python or NumPy", Cause.EFFECT)
    while True:
        graph, traced = Graph(device, is_torch_call), plain and Transcript()
        if end != start:  # with the same draws, the results can be compared
            start.restore()
        try:
            with _seeing_through_len(), suppress(_Retry):
                found, samples = _traced_run(graph, function, structure, rows, traced)
                break
        except Untraceable:
            raise
        except Exception as error:
            raise graph.obstacle or Untraceable(
                f"fails on symbolic sizes at {line_of(error)}, with {error!r:.120}"
            ) from None
        finally:
            graph.close()
    if any(ref() is not None for ref in graph.made) and _are_kept(graph):
        _plain_run(function, structure, rows, None)  # so that what it keeps is no tracer
        raise Untraceable("keeps a tensor that it computes", Cause.CHANGING_STATE)
    same = found.results == outcome.results and found.overwrites == outcome.overwrites
    if not (same and (graph.moves_draws or all(map(close, samples, expected)))):
        raise Untraceable("gives other results when it is traced")
    if plain and traced:
        plain.require_same(traced, bool(tensors_in(statics(structure))))
    for work in graph.later:
        work()
    found.singly = [
        Reason(Cause.NO_RULE, f"calls {node.name}, which has no batched form,", node.line)
        for node in found.nodes
        if node.run is singly and node.depends != SHARED
    ]
    return found, outcome


def _are_kept(graph: Graph) -> bool:
    """Tell whether a tracer survives garbage collection. A full one is slow, so it comes last."""
    for generation in (1, 2):
        gc.collect(generation)
        if all(ref() is None for ref in graph.made):
            return False
    return True


def _plain_run(
    function: Func, structure: Structure, rows: Sequence[Tensor], transcript: Transcript | None
) -> tuple[Outcome, list[Tensor]]:
    """Run the code on copies of the real tensors. Return its outcome and its result tensors."""

    def copy(x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def leaf(x: Structure) -> Structure:
        return Static(x.value.value) if type(x) is Static and type(x.value) is Number else x

    by_id = {id(x): as_group(copy(x)) if is_group(x) else copy(x) for x in rows}
    copies = [by_id[id(x)] for x in rows]
    before = [x._version for x in copies]
    kwargs, *args = build(map_structure(leaf, structure), iter(copies))
    call = partial(function, *args, **kwargs)
    result = transcript.run(call, copies) if transcript else call()
    overwrites = tuple([i for i, x in enumerate(copies) if x._version != before[i]])
    same = bool(args) and isinstance(result, Tensor) and result is args[0]
    result = None if same and overwrites else result
    tensors = tensors_in(result)
    others = [x for x in tensors_in([args, kwargs]) if not any(x is y for y in copies)]
    outcome = Outcome(
        _describe(result), overwrites, find_views(tensors, copies, others), same, TRACE
    )
    return outcome, [x.detach() for x in (*tensors, *(copies[i] for i in overwrites))]


def _describe(result: object) -> Structure:
    def leaf(x: object) -> Structure:
        if isinstance(x, Tensor):
            return Slot(RowType.of(sample_of(x)))
        x = torch.Size(map(pinned, x)) if type(x) is torch.Size else hint(x)
        if not is_plain(x):
            raise Untraceable(f"returns a {type(x).__name__}")
        return Static(x)

    return structure_of(result, leaf)


def _traced_run(
    graph: Graph,
    function: Func,
    structure: Structure,
    rows: Sequence[Tensor],
    transcript: Transcript | None,
) -> tuple[Trace, list[Tensor]]:
    """Run the code on tracers. Return the trace, and its outputs' values in the sample."""
    symbols, shared = graph.symbols, list[Tracer]()
    kinds: list[type] = []

    def symbol(value: float, is_size: bool = True) -> Symbol:
        kinds.append(type(value))
        return symbols.input(value, is_size)

    stacked = [graph.tracer(x.contiguous(), [*map(symbol, x.shape)], OWN) for x in rows]
    for row, x in zip(rows, stacked, strict=True):
        if is_group(row):
            as_group(x)

    firsts = dict(zip(map(id, rows[::-1]), stacked[::-1], strict=True))
    given = [firsts[id(row)] for row in rows]
    remaining = iter(given)

    def value(x: Structure) -> Any:
        if isinstance(x, Container):
            return join(x.shell, list(map(value, x.items)))
        if isinstance(x, Slot):
            return next(remaining)
        if isinstance(x.value, Tensor):
            shared.append(graph.tracer(x.value, x.value.shape, SHARED))
            return shared[-1]
        return as_number(symbol(x.value.value, False)) if type(x.value) is Number else x.value

    kwargs, *args = value(structure)
    graph.set_inputs(stacked + shared)
    call, items = partial(function, *args, **kwargs), leaves([args, kwargs])
    with _tracing(graph), FunctionRules(graph), dispatching_to(Dispatcher(graph, stacked)):
        result = transcript.run(call, given) if transcript else call()
        if graph.must_retry:  # the code caught it
            raise _Retry
        # A number that it stores in an argument may be the sample's own. It is not that symbol.
        if list(map(id, items)) != list(map(id, leaves([args, kwargs]))):
            raise Untraceable("changes an argument", Cause.CHANGING_STATE)
        overwrites = tuple([i for i, x in enumerate(stacked) if x.writes])
        result = None if overwrites and result is args[0] else result
        returned = leaves(result)
        tensors = [x for x in returned if isinstance(x, Tensor)]
        outputs = graph.current(tensors + [stacked[i] for i in overwrites])
        graph.require_known_aliases(outputs)
    if graph.obstacle:
        raise graph.obstacle
    results = _describe(result)
    wanted = [
        simplified(size)
        for x in returned
        if isinstance(x, (Tensor, int, float, *SYMBOLIC)) and type(hint(x)) in _SIZED
        for size in (x.shape if isinstance(x, Tensor) else [x])
    ]
    places = [x.place for x in outputs]
    fuse_attention(_needed(graph.nodes, places), places, graph.device)
    drop_unused_states(nodes := _needed(graph.nodes, places))
    if nodes and not places:  # such a call is never run
        raise Untraceable(f"returns no tensor, but calls {nodes[-1].name}, which may fail")
    numbers = list(graph.numbers.values())
    found = Trace(
        nodes=nodes,
        constants=graph.constants,
        shapes=list(graph.shapes),
        numbers=[place for place, _ in numbers],
        kinds=kinds,
        evaluate=symbols.compile([x for _, x in numbers], guarded=False),
        given=symbols.places([x for _, x in numbers]),
        guarded=symbols.compile(wanted, guarded=True),
        results=results,
        outputs=places,
        overwrites=overwrites,
        groups=tuple([i for i, x in enumerate(tensors) if is_group(x)]),
        singly=[],
        pins=symbols.compile([pin.size for pin in symbols.pins], guarded=False),
        pinned=[(x.value, Reason(Cause.FIXED_SIZE, x.reason, x.line)) for x in symbols.pins],
    )
    return found, [x.sample.detach() for x in outputs]


_SIZED = (Tracer, Tensor, nn.Parameter, int, float, bool)


def _needed(nodes: list[Node], outputs: Sequence[int]) -> list[Node]:
    """Return the nodes that lead to an output, or whose error the code would see.

    Each learns which values it is the last to read.
    """
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.results) or node.may_raise:
            node.frees = list({*places_in(node.args), *node.results} - live)
            live.update(node.frees)
            kept.append(node)
    return kept[::-1]


@contextmanager
def _tracing(graph: Graph) -> Iterator[None]:
    """Make a graph the active one, with autocast's cache off, which would keep tracers."""
    before, cached = active.graph, torch.is_autocast_cache_enabled()
    active.graph = graph
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        active.graph = before
        torch.set_autocast_cache_enabled(cached)
        torch.clear_autocast_cache()  # which the code may have switched on again


# The built-in `len` turns a symbolic size into a plain one. So a module that calls it on a tracer
# gets a `len` of its own while code is traced, which for anything else is the built-in.
class _Retry(BaseException):
    pass


_calls_len: dict[int, dict[str, object]] = {}
_lock = threading.RLock()


def _len(x: Sized, /) -> int:
    return x.shape[0] if type(x) is Tracer and active.graph and x.dim() else builtins.len(x)


def _tracer_len(x: Tracer) -> int:
    frame = sys._getframe(1)
    names = frame.f_globals
    if active.graph and "len" in frame.f_code.co_names and "len" not in names and x.dim():
        _calls_len[id(names)] = names
        active.graph.must_retry = True
        raise _Retry
    return int(Tensor.__len__(x))  # type: ignore[no-untyped-call]


Tracer.__len__ = _tracer_len  # type: ignore[method-assign,assignment]


@contextmanager
def _seeing_through_len() -> Iterator[None]:
    with _lock:
        lent = [names for names in _calls_len.values() if "len" not in names]
        for names in lent:
            names["len"] = _len
        try:
            yield
        finally:
            for names in lent:
                del names["len"]

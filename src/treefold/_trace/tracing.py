"""Make a `Trace` of code for one example, by running it on tracers for one sample call.

The code runs once as it is, too. A trace whose torch calls or results differ from that run's is
refused.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treefold._device.random_state import RandomState
from treefold._ir.containers import join, leaves, split_any
from treefold._ir.outcome import STATIC, TRACE, Outcome, find_views
from treefold._ir.reason import Cause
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
from treefold._state.own_graph import OwnGraph
from treefold._torch.calls import Func
from treefold._torch.compare import close
from treefold._torch.frames import line_of
from treefold._torch.internals import dispatching_to
from treefold._torch.interrupts import holding_interrupts
from treefold._torch.numbers import as_number
from treefold._torch.symbols import SYMBOLIC, hint, pinned, simplified
from treefold._trace.assembly import Assembly
from treefold._trace.dispatch import Dispatcher
from treefold._trace.functions import AutogradBarrier, FunctionRules
from treefold._trace.gradients import anchored
from treefold._trace.graph import (
    Graph,
    Retry,
    Tracer,
    Untraceable,
    active,
    guard_emptiness,
    sample_of,
)
from treefold._trace.lending import lending_builtins
from treefold._trace.nodes import OWN, SHARED
from treefold._trace.trace import Trace
from treefold._trace.transcript import Transcript, tests_identity
from treefold._trace.vectorise import tensors_in
from treefold._tuning import counts


class ReturnsObjects(Exception):
    """Code returns more than tensors and plain values in containers, which a `Structure` holds."""


class Number(NamedTuple):
    """A leaf of a call's structure: a Python number that may differ from call to call."""

    value: float
    is_like_size: bool = False
    """Whether to give up if the code needs it as a plain number, and calls differ in it."""


@holding_interrupts()
def trace(
    function: Func,
    structure: Structure,
    rows: Sequence[Tensor],
    device: torch.device,
    is_torch_call: bool = False,
    is_real: bool = True,
) -> tuple[Trace, Outcome]:
    """Trace a call with these stacked arguments, and return the trace and the call's outcome.

    A trace's sizes are those of the rows and then the `Number`s, in the structure's order. Raises
    `Untraceable`, or whatever the code itself raises for this call. Torch's own functions are
    written for symbols, so of those only the results are compared. Unless the rows' numbers are
    real, code that reads one raises `NeedsNumbers`: it might go a way that no call takes.
    """
    counts.traces += 1
    start = RandomState.capture(device)
    plain = None if is_torch_call else Transcript()
    own, own_weights = None if is_torch_call else OwnGraph(), dict[int, Tensor]()
    with AutogradBarrier(own):
        outcome, expected = _plain_run(function, structure, rows, plain)
    end = RandomState.capture(device)
    if end[:2] != start[:2]:
        raise Untraceable("draws random numbers with Python or NumPy", Cause.EFFECT)
    while True:
        graph, traced = Graph(device, is_torch_call, is_real, end != start), plain and Transcript()
        graph.differentiates, graph.own_weights = bool(own and own.is_used), own_weights
        graph.own_copy = partial(anchored, graph)
        if end != start:  # with the same draws, the results can be compared
            start.restore()
        try:
            with lending_builtins(), suppress(Retry):
                finish, *found, samples, shared = _traced_run(
                    graph, function, structure, rows, traced
                )
                break
        except Untraceable:
            raise
        except Exception as error:
            raise graph.obstacle or Untraceable(
                f"fails on symbolic sizes at {line_of(error)}, with {error!r:.120}"
            ) from None
        finally:
            graph.close()
    may_keep = not is_torch_call or isinstance(function, FunctionType)
    if may_keep and any(ref() is not None for ref in graph.made) and _are_kept(graph):
        _plain_run(function, structure, rows, None)  # so that what it keeps is no tracer
        raise Untraceable("keeps a tensor that it computes", Cause.CHANGING_STATE)
    same = found == [outcome.results, outcome.overwrites]
    if not (same and (graph.moves_draws or all(map(close, samples, expected)))):
        raise Untraceable("gives other results when it is traced")
    if plain and traced:
        plain.require_same(traced, bool(tensors_in(statics(structure))))
    if shared and not is_torch_call:  # so that no write to such a result is lost
        others = [(base, tuple(x for x in own if x not in shared)) for base, own in outcome.views]
        outcome = outcome._replace(views=(*[x for x in others if x[1]], (STATIC, shared)))
    made = finish()
    if plain:
        made.torch_calls, made.python_calls = plain.torch_calls, plain.python_calls
        made.tests_identity = any(map(tests_identity, plain.codes))
    return made, outcome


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
        return (x.detach() if transcript else x).clone(memory_format=torch.contiguous_format)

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
    if transcript:
        _require_described(result)
    tensors = tensors_in(result)
    others = [x for x in tensors_in([args, kwargs]) if not any(x is y for y in copies)]
    outcome = Outcome(
        _describe(result), overwrites, find_views(tensors, copies, others), same, TRACE
    )
    return outcome, [x.detach() for x in (*tensors, *(copies[i] for i in overwrites))]


def _require_described(result: object) -> None:
    """Raise unless a result's structure tells all about it, so that it can be built again."""
    stack, met = [result], set[int]()
    for x in stack:
        if parts := split_any(x):
            own, again = (getattr(y, "__dict__", {}) for y in (x, join(*parts)))
            is_whole = own.keys() == again.keys() and not isinstance(x, defaultdict)
            stack += parts[1]
        elif isinstance(x, Tensor):
            is_whole = type(x) is not nn.Parameter
            if type(x) not in (Tensor, nn.Parameter) or (vars(x) and not is_group(x)):
                raise Untraceable("returns a tensor with a class or attributes of its own")
        else:
            is_whole = is_plain(x) and not isinstance(x, np.generic)
        if not is_whole or (id(x) in met and type(x) is not tuple and not is_plain(x)):
            raise ReturnsObjects
        met.add(id(x))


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
) -> tuple[Callable[[], Trace], Structure, tuple[int, ...], list[Tensor], tuple[int, ...]]:
    """Run the code on tracers.

    Return what makes the trace. With it come the sample's results, writes and outputs' values, and
    which results are views of tensors that calls share.
    """
    symbol, shared = graph.symbol, list[Tracer]()
    stacked = [graph.tracer(_sample(graph, x), [*map(symbol, x.shape)], OWN) for x in rows]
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
        return as_number(symbol(*x.value)) if type(x.value) is Number else x.value

    kwargs, *args = value(structure)
    graph.set_inputs(stacked + shared)
    call, items = partial(function, *args, **kwargs), leaves([args, kwargs])
    rules = FunctionRules(graph)
    with (
        _tracing(graph),
        closing(rules.gradients),
        rules,
        dispatching_to(Dispatcher(graph, stacked)),
    ):
        result = transcript.run(call, given) if transcript else call()
        if graph.must_retry:  # the code caught it
            raise Retry
        # A number that it stores in an argument may be the sample's own. It is not that symbol.
        if list(map(id, items)) != list(map(id, leaves([args, kwargs]))):
            raise Untraceable("changes an argument", Cause.CHANGING_STATE)
        overwrites = tuple([i for i, x in enumerate(stacked) if x.writes])
        result = None if overwrites and result is args[0] else result
        returned = leaves(result)
        tensors = [x for x in returned if isinstance(x, Tensor)]
        outputs = graph.current(tensors + [stacked[i] for i in overwrites])
        graph.require_known_aliases(outputs)
        if any(map(rules.gradients.is_leaf, tensors)):
            raise Untraceable("gives a tensor that it has made require a gradient", Cause.EFFECT)
        guard_emptiness([size for x in outputs for size in x.shape])
    if graph.obstacle:
        raise graph.obstacle
    results = _describe(result)
    wanted = [
        simplified(size)
        for x in returned
        if isinstance(x, (Tensor, int, float, *SYMBOLIC)) and type(hint(x)) in _SIZED
        for size in (x.shape if isinstance(x, Tensor) else [x])
    ]
    groups = tuple([i for i, x in enumerate(tensors) if is_group(x)])
    assembly = Assembly(graph, [x.place for x in outputs], wanted, sum(x.dim() for x in rows))
    finish = partial(assembly.finish, results, overwrites, groups)
    captured = set(map(id, graph.captured.values()))
    views = tuple([i for i, x in enumerate(outputs[: len(tensors)]) if id(x.root) in captured])
    return finish, results, overwrites, [x.sample.detach() for x in outputs], views


def _sample(graph: Graph, row: Tensor) -> Tensor:
    return (row.detach() if graph.differentiates else row).contiguous()


_SIZED = (Tracer, Tensor, nn.Parameter, int, float, bool)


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

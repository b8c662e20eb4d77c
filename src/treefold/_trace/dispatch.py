"""Decide what each ATen operator adds to a trace.

In this order: a write becomes a new value; an operator with a rule follows it; one that torch
composes of others is taken apart; and any other holds only for the sizes that it has in the sample.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import enable_reentrant_dispatch

from treefold._device.random_state import RandomState
from treefold._device.transfers import HOST
from treefold._ir.containers import leaves
from treefold._ir.outcome import AT_ONCE, SINGLY
from treefold._ir.reason import Cause
from treefold._ir.rows import RowType, Slot
from treefold._ir.signature import Batch
from treefold._ir.structure import Container, Static, Structure, structure_of
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.calls import Args, Func, Kwargs, Operator, tensors_among
from treefold._torch.facts import Facts, facts
from treefold._torch.internals import (
    dispatching_to,
    inside_autograd_function,
    take_shape,
    without_dispatch_modes,
)
from treefold._torch.mode import Autocast, autocasting, current_mode
from treefold._torch.operators import decomposed
from treefold._torch.symbols import SYMBOLIC, name_of, pinned
from treefold._trace.graph import (
    Graph,
    Tracer,
    Untraceable,
    emit_each,
    guard_emptiness,
    on_samples,
    require,
    sample_of,
)
from treefold._trace.nodes import SHARED, Node, Unsupported, per_call
from treefold._trace.rules import RULES, pointwise
from treefold._trace.rules.views import reshaped
from treefold._trace.trial import examine
from treefold._trace.vectorise import run_batched, tensors_in

_META = torch.device("meta")
_RESHAPES = "squeeze_", "unsqueeze_"


class Dispatcher:
    """The dispatch handler of a trace. `writable` are the arguments that the code may write to."""

    def __init__(self, graph: Graph, writable: Sequence[Tracer]) -> None:
        self._graph, self._inference = graph, torch.is_inference_mode_enabled()
        self._writable = set(map(id, writable))
        self._made: dict[Hashable, list[int]] = {}  # the results' places, by the call

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        graph, name, known = self._graph, op.overloadpacket.__name__, facts(op.overloadpacket)
        if op.namespace == "profiler":  # as an optimiser marks its steps
            return op(*args, **kwargs or {})
        if graph.device != _META and _has_no_numbers(name, args, kwargs or {}):
            with graph.symbols.pinning("takes a derivative in forward mode"), on_samples():
                _pinned([list(x.shape) for x in tensors_among(args)])
                return op(*sample_of(_pinned(list(args))), **kwargs or {})
        if inside_autograd_function():
            graph.refuse("applies an autograd.Function", Cause.EFFECT)
        if torch.is_inference_mode_enabled() != self._inference:
            graph.refuse("switches inference mode", Cause.EFFECT)
        outer = graph.operator, graph.facts, graph.is_random, graph.autocast, graph.suits_empty
        first, graph.operator, graph.facts = len(graph.nodes), name, known
        graph.is_random = torch.Tag.nondeterministic_seeded in op.tags
        try:
            args, kwargs = self._on_device(name, args, kwargs or {})
            with dispatching_to(self):
                args = graph.current(tuple(args))
                graph.suits_empty = known.suits_empty or torch.Tag.pointwise in op.tags
                for x in tensors_among(args) if graph.reads and not graph.suits_empty else ():
                    guard_emptiness(x.shape)
                if not outer[0]:
                    graph.autocast = self._autocast_inside(op, args, kwargs)
                call = self._described(op, args, kwargs)
                result = self._apply(op, name, list(args), kwargs)
            is_repeat = self._reuse(call, result, graph.nodes[first:])
            for node in graph.nodes[first:] if is_repeat or _may_raise(known, args) else ():
                node.may_raise = not is_repeat
            return result
        finally:
            graph.operator, graph.facts, graph.is_random, graph.autocast, graph.suits_empty = outer

    def _described(self, op: Operator, args: Args, kwargs: Kwargs) -> Hashable:
        """Return a key that is equal for calls with equal results, or None if there is none."""
        if op._schema.is_mutable or self._graph.is_torch_call or self._graph.differentiates:
            return None
        items = [*args, *kwargs, *kwargs.values()]
        return op, torch.is_grad_enabled(), self._graph.autocast, _key(self._graph.current(items))

    def _reuse(self, call: Hashable, result: object, nodes: Sequence[Node]) -> bool:
        """Point a call's results at those of an equal one before it. Tell whether there was one.

        Libraries often work out the same masks and indices in every layer.
        """
        made = {place for node in nodes for place in node.results}
        results = [x for x in leaves(result) if type(x) is Tracer]
        is_new = results and all(x.place in made for x in results)
        if call is None or not is_new or any(node.is_random for node in nodes):
            return False
        places = self._made.setdefault(call, own := [x.place for x in results])
        for x, place in zip(results, places, strict=True):
            x.place = place
        return places is not own

    def _autocast_inside(self, op: Operator, args: Args, kwargs: Kwargs) -> Autocast:
        """Return the code's autocast if it acts on this operator's parts, as in a GRU."""
        with enable_reentrant_dispatch():
            autocast = current_mode().autocast
        if not autocast or op._schema.is_mutable:
            return ()
        if self._graph.is_random:
            return autocast
        samples, options = sample_of(args), {k: sample_of(x) for k, x in kwargs.items()}
        with on_samples(autocast):
            cast = tensors_in(op(*samples, **options))
        with on_samples():
            pairs = zip(cast, tensors_in(op(*samples, **options)), strict=True)
            return () if all(x.dtype == y.dtype and x.equal(y) for x, y in pairs) else autocast

    def _on_device(self, name: str, args: Sequence[Any], kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Change the arguments so that a tensor which the code makes is made on the device."""
        if (device := self._graph.device) == HOST:
            return args, kwargs
        if name == "lift_fresh":
            with without_dispatch_modes():
                return [args[0].to(device)], kwargs
        if "device" in kwargs and not tensors_among(args):
            self._graph.moves_draws |= kwargs["device"] != device and (
                self._graph.is_random or name == "empty"
            )
            return args, {**kwargs, "device": device}
        return args, kwargs

    def _apply(self, op: Operator, name: str, args: list[Any], kwargs: Kwargs) -> object:
        graph, schema = self._graph, op._schema
        given = schema.arguments[len(args) :]
        args += [x.default_value for x in given if not x.kwarg_only]
        if graph.facts.depends_on_layout:
            graph.refuse(f"calls {name}, which depends on the layout in memory", Cause.NO_RULE)
        if name == "detach_":  # by `torch.tensor`, of what it has just made
            return args[0]
        if name == "is_same_size":  # forward mode asks these two of a tangent
            return args[0].shape == args[1].shape
        if name == "_has_same_storage_numel":
            return True
        if name in _RESHAPES and not graph.is_input(args[0]):
            return self._reshaped_in_place(args[0], getattr(torch.ops.aten, name[:-1])(*args))
        if schema.is_mutable:
            return self._write(op, name, args, kwargs)
        fallback = pointwise.RULE if torch.Tag.pointwise in op.tags else None
        if rule := RULES.get(name, fallback) if op.namespace == "aten" else fallback:
            names = [x.name in rule.symbolic for x in schema.arguments]
            with graph.symbols.pinning(f"gives a size to {name}"):
                own = [x if free else _pinned(x) for x, free in zip(args, names, strict=False)]
            result = rule.apply(op, *own, **kwargs)
            if result is not NotImplemented:
                return result
        with graph.symbols.pinning(f"calls {name}, which has no rule for sizes that differ,"):
            try:
                whole = graph.facts.stays_whole
                result = NotImplemented if whole else op.decompose(*args, **kwargs)
                if result is NotImplemented and name.endswith(("_backward", "_backward_data")):
                    result = decomposed(op, args, kwargs)
            except RuntimeError:  # its C++ asked for plain sizes
                result = NotImplemented
            return self._fixed(op, name, args, kwargs) if result is NotImplemented else result

    def _reshaped_in_place(self, x: Any, new: Any) -> Tensor:
        """Let a tensor that the code has made gain or lose an axis of size 1."""
        graph = self._graph
        has_views = any(
            y.source is x for ref in graph.made if (y := ref()) is not None and y is not new
        )
        if x.renewed or has_views:
            graph.refuse(f"calls {graph.operator} to change a tensor", Cause.NO_RULE)
        if x.source is not None:  # it stays a view of that
            before, after, again, write_back = x.shape, new.shape, x.again, x.write_back
            x.again = lambda: reshaped(again(), after)
            x.write_back = write_back and (lambda old, y: write_back(old, reshaped(y, before)))
        with graph.symbols.unguarded():
            take_shape(x, new.shape)
        graph.point(x, new)
        return x  # type: ignore[no-any-return]

    def _write(self, op: Operator, name: str, args: Sequence[Any], kwargs: Any) -> Tensor:
        graph, x = self._graph, args[0]
        if not name.endswith("_") or torch.Tag.inplace_view in op.tags or type(x) is not Tracer:
            graph.refuse(f"calls {name} to change a tensor", Cause.NO_RULE)
        if graph.is_input(x.root) and id(x.root) not in self._writable:
            graph.refuse(
                "writes to a weight, a buffer or another tensor that calls share", Cause.EFFECT
            )
        if name in pointwise.FILLS:
            new = pointwise.filled(op, *args, **kwargs)
        elif not hasattr(torch.ops.aten, name[:-1]):
            graph.refuse(f"calls {name} to change a tensor", Cause.NO_RULE)
        else:
            new = getattr(torch.ops.aten, name[:-1])(*args, **kwargs).to(x.dtype)
        require(new.shape == x.shape)
        view = x
        while (source := view.source) is not None:
            if (write_back := view.write_back) is None:
                graph.refuse("writes through a view that cannot be followed", Cause.NO_RULE)
            view, new = source, write_back(graph.current(source), new)
        if view.renewed:
            new = view.renewed(new)
        elif not torch.is_grad_enabled():
            new = pointwise.with_gradient_of(view, new)
        graph.note_write(view)
        view.writes += 1
        graph.point(view, graph.current(new.clone() if new.source is not None else new))
        return x

    def _fixed(self, op: Operator, name: str, args: list[object], kwargs: Kwargs) -> object:
        """Add a node for an operator without a rule, and pin all of its sizes."""
        graph, args = self._graph, _pinned(args)
        tracers = [x for x in leaves(args) if type(x) is Tracer]
        with without_dispatch_modes():
            before = RandomState.capture(graph.device) if graph.is_random else None
            result = op(*sample_of(args), **{k: sample_of(x) for k, x in kwargs.items()})
            if before:  # `emit_each` draws again
                before.restore()
        results: list[Any] = list(result) if isinstance(result, tuple | list) else [result]
        if not all(isinstance(x, Tensor) for x in results):
            graph.refuse("reads a value", Cause.READ)
        if torch.Tag.dynamic_output_shape in op.tags:
            graph.refuse(
                f"calls {name}, whose result's shape depends on values,", Cause.SHAPE_FROM_VALUES
            )
        _pinned([list(x.shape) for x in tracers])
        found = emit_each(op, singly, [x.shape for x in results], *args, **kwargs)
        graph.nodes[-1].may_raise = True
        if tracers and graph.nodes[-1].depends != SHARED:
            slots, samples = [structure_of(x, _leaf) for x in args], [x.sample for x in tracers]
            graph.later.append(partial(_vectorise, graph.nodes[-1], slots, samples))
        return tuple(found) if type(result) is tuple else found


def _has_no_numbers(name: str, args: Args, kwargs: Kwargs) -> bool:
    """Tell whether an operator makes forward mode's zero tangent, or finds the shape of one.

    Real zeros would not do for it, since their product with infinity is not zero.
    """
    tensors = tensors_among(args)
    is_on_meta = bool(tensors) and all(x.is_meta for x in tensors)
    return name == "_efficientzerotensor" or kwargs.get("device") == _META or is_on_meta


def _key(x: object) -> Hashable:
    if type(x) is list:
        return tuple(map(_key, x))
    if type(x) is Tracer:
        return x.place
    return name_of(x) if isinstance(x, SYMBOLIC) else Static(x)


def _may_raise(known: Facts, args: Args) -> bool:
    if known.divides:
        return not any(x.is_floating_point() for x in tensors_among(args))
    return known.checks_values


def _pinned(x: object) -> Any:
    return list(map(_pinned, x)) if type(x) is list else pinned(x)


def _leaf(x: object) -> Structure:
    return Slot(RowType.of(x.sample)) if type(x) is Tracer else Static(x)


def singly(*_: object, **__: object) -> NoReturn:
    """Serve as the `run` of a node whose calls must run one at a time."""
    raise Unsupported("has no batched form")


def _vectorise(node: Node, arguments: Sequence[Structure], samples: Sequence[Tensor]) -> None:
    """Give a node without a rule the way of batching that a trial finds, if any."""
    structure = Container(tuple, (structure_of(node.kwargs, Static), *arguments))
    rows = [x.detach().requires_grad_(x.is_floating_point()) for x in samples]
    with torch.set_grad_enabled(node.grad), autocasting(node.autocast, cache=False):
        try:
            outcome = examine(node.op, structure, rows, rows[0].device)
        except RuntimeError:  # it has no derivative for one of them
            outcome = examine(node.op, structure, [x.detach() for x in rows], rows[0].device)
    if outcome.method == AT_ONCE or outcome.overwrites:
        what = f"calls {node.name}, whose result may depend on values for its shape,"
        raise Untraceable(what, Cause.SHAPE_FROM_VALUES, node.line)

    def run(op: Func, out: list[Shapes], *args: object, **_: object) -> list[Jagged]:
        count = out[0].count
        tensors = [per_call(x, count).rows for x in leaves(args) if isinstance(x, Tensor | Jagged)]
        results = run_batched(op, structure, outcome, current_mode(), Batch(count, tensors))
        return list(map(Jagged, out, results))

    if outcome.method != SINGLY:
        node.run = run

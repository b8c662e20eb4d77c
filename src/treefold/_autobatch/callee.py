"""Run a user's batched function on a batch, and hold its results to what was promised."""

import dis
import functools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._autobatch.constants import changed_after_recording
from treefold._autobatch.context import INSIDE_OPERATION, context, switched
from treefold._autobatch.pending import settle
from treefold._autobatch.spec import Spec, Whole, build, packager, show, slots, wholes
from treefold._autobatch.structure import leaves, split
from treefold._engine.internals import shares_memory, version, without_function_modes
from treefold._engine.mode import Mode
from treefold._engine.ragged import Ragged
from treefold._engine.signature import Batch, RowType, Signature, Slot


class Callee(NamedTuple):
    """An operation, apart from any wrapper: two wrappers around one module are one operation."""

    function: Callable[..., Any]
    label: str | None = None
    lifted: bool = False
    """Whether it is a torch function that is called for one example, and not a marked one."""


def identity(x: Any) -> Hashable:
    return (id(x.__self__), id(x.__func__)) if isinstance(x, MethodType) else id(x)


class OwnFunction:
    """One that treefold itself makes an operation of, and so knows more about."""

    only_moves = False
    """Whether it computes nothing, which leaves nothing to fuse."""

    def before_steps(self) -> None:
        """Do what serves the whole batch, and so must stay out of a step's trace."""


VMAP, SINGLY, AT_ONCE = "vmap", "singly", "at once"
WHOLE = -1
_AS_IT_IS = nullcontext()
Views = tuple[tuple[int | None, tuple[int, ...]], ...]


class Outcome(NamedTuple):
    """What a probe found that calls with one signature do."""

    results: Spec
    overwrites: tuple[int, ...] = ()
    """The argument slots that are written to. Their new values follow the results."""
    views: Views = ()
    """Results that share memory: with an argument slot, a `WHOLE` one, or only one another."""
    same: bool = False
    """Whether the result is the first argument itself."""
    method: str = VMAP
    """How a torch function is batched: one of the constants, or the ATen overload to decompose."""


def viewed(results: Sequence[Tensor], stacked: Sequence[Tensor], whole: Sequence[Tensor]) -> Views:
    found: dict[int | None, list[int]] = {}
    bases = [*enumerate(stacked), *((WHOLE, x) for x in whole)]
    strided = {place: x for place, x in enumerate(results) if x.layout == torch.strided}
    starts = Counter(x.data_ptr() for x in strided.values())
    for place, x in strided.items():
        slot = next((slot for slot, base in bases if shares_memory(x, base)), None)
        if slot is not None or (x.data_ptr() and starts[x.data_ptr()] > 1):
            found.setdefault(slot, []).append(place)
    return tuple((slot, tuple(places)) for slot, places in found.items())


class ChangedOutcome(RuntimeError):
    """An operation did not do what it did when it was probed."""


def call(
    callee: Callee, arguments: Spec, batch: Batch, promised: Sequence[Slot] = ()
) -> tuple[Spec, list[Tensor]]:
    """Call the function, and return the spec and the tensors of its results."""
    if not batch.tensors:
        raise TypeError(
            "an operation needs at least one tensor or number among its arguments, "
            "or it cannot tell how many rows to return"
        )
    kwargs, *args = build(arguments, iter(batch.tensors), batch.offsets)
    tensors: list[Tensor] = []
    before, context.recorder = context.recorder, INSIDE_OPERATION
    try:
        result = callee.function(*args, **kwargs)
        with without_function_modes():
            return _describe(result, batch, promised, tensors), tensors
    finally:
        context.recorder = before


def _describe(result: Any, batch: Batch, promised: Sequence[Slot], tensors: list[Tensor]) -> Spec:
    if isinstance(result, Tensor):
        if type(result) is not Tensor:
            result = settle(result)
        shape = tuple(result.shape)
        if shape[:1] != (batch.rows,):
            raise ValueError(
                f"an operation must return one row per call, but for {batch.rows} it returned "
                f"shape {list(shape)}. Keep the first axis: a loss needs reduction='none'."
            )
        tensors.append(result)
        return RowType(shape[1:], result.dtype)
    if type(result) is tuple:
        return tuple, *[_describe(item, batch, promised, tensors) for item in result]
    if type(result) is Ragged and isinstance(values := result.values, Tensor):
        index = _list_index(result, batch, promised[len(tensors) : len(tensors) + 1])
        tensors.append(values)
        return Slot(RowType(values.shape[1:], values.dtype), index)
    if result is None:
        return Whole(None)
    if parts := split(result):
        return parts[0], *[_describe(item, batch, promised, tensors) for item in parts[1]]
    raise TypeError(
        "an operation must return tensors, Raggeds of tensors or None, alone or in tuples, "
        f"dataclasses and dicts, not {type(result).__name__}"
    )


def _list_index(result: Ragged, batch: Batch, promised: Sequence[Slot]) -> int:
    """Which of the call's lists a result follows."""
    candidates = [slot.list_index for slot in promised if slot.list_index >= 0]
    candidates += range(len(batch.offsets))
    for same in (operator.is_, torch.equal):
        for index in candidates:
            offsets = batch.offsets[index]
            if same(result.offsets, offsets) and (
                offsets.is_meta or len(result.values) == offsets[-1]
            ):
                return index
    raise ValueError(
        "an operation can only return a Ragged with the groups of one that it was given. "
        "Make it with that one's with_values."
    )


def closed_over(function: Callable[..., Any]) -> dict[str, Any]:
    """The variables of enclosing functions that this one reads and does not assign."""
    found = {}
    if type(function) is FunctionType and function.__closure__:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
            if name not in _assigned(function.__code__):
                with suppress(ValueError):  # it has no value yet
                    found[name] = cell.cell_contents
    return found


@functools.lru_cache(maxsize=1024)
def _assigned(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}


class OperationSignature(Signature):
    def __init__(
        self,
        callee: Callee,
        spec: Spec,
        outcome: Outcome,
        mode: Mode,
        name: Callable[[Callee], str],
    ) -> None:
        arguments, recorded = slots(spec), outcome.method != AT_ONCE
        written = tuple(arguments[i] for i in outcome.overwrites) if recorded else ()
        results = slots(outcome.results) + written if recorded else ()
        lists = sum(slot.list_index >= 0 for slot in arguments)
        # A tensor that is written to under no_grad keeps its gradient, so its copy must.
        outer = mode._replace(grad=not mode.inference) if written else mode
        super().__init__(arguments, results, lists, outer, outcome.method in (SINGLY, AT_ONCE))
        self.callee, self.spec, self.outcome, self._name = callee, spec, outcome, name
        self.call_mode, self.number = mode, -1
        self.returns_lists = any(slot.list_index >= 0 for slot in results)
        self.usual = bool(results) and not (
            self.returns_lists or outcome.overwrites or outcome.same
        )
        self.only_result = outcome.results if type(outcome.results) is RowType else None
        self.types = tuple(slot.type for slot in results)
        self.package = packager(outcome.results)
        self._shared = [(x, version(x)) for x in wholes(spec) if isinstance(x, Tensor)]
        self._closure = {} if callee.lifted else closed_over(callee.function)

    @property
    def name(self) -> str:
        return self._name(self.callee)

    def run(self, batch: Batch) -> Sequence[Tensor]:
        self._require_unchanged()
        return self._compute(batch)

    def plain(self) -> tuple[Hashable, Callable[[Batch], Sequence[Tensor]]] | None:
        function = self.callee.function
        own = function if isinstance(function, OwnFunction) else OwnFunction()
        if self.callee.lifted or self.outcome.overwrites or own.only_moves:
            return None
        self._require_unchanged()
        own.before_steps()
        return identity(function), self._call

    def _call(self, batch: Batch) -> list[Tensor]:
        kwargs, *args = build(self.spec, iter(batch.tensors), batch.offsets)
        with switched(INSIDE_OPERATION):
            found = leaves(self.callee.function(*args, **kwargs))
        tensors = [x.values if isinstance(x, Ragged) else x for x in found if x is not None]
        with without_function_modes():
            if [RowType(x.shape[1:], x.dtype) for x in tensors] != list(self.types):
                raise ChangedOutcome("its results' types have changed")
        return tensors

    def _compute(self, batch: Batch) -> Sequence[Tensor]:
        given, overwrites = batch.tensors, self.outcome.overwrites
        if overwrites:
            copies = [x.clone() if i in overwrites else x for i, x in enumerate(given)]
            batch = batch._replace(tensors=copies)
        with self.call_mode.entered() if overwrites else _AS_IT_IS:
            results, tensors = call(self.callee, self.spec, batch, self.results)
        if results != self.outcome.results:
            raise ChangedOutcome(
                f"an operation returned {show(results)} for each call, where it had returned "
                f"{show(self.outcome.results)}. These types must not depend on the values or the "
                "number of rows. If the model has changed, make its weaves again."
            )
        return tensors + [batch.tensors[i] for i in overwrites]

    def _require_unchanged(self) -> None:
        for tensor, before in self._shared:
            if version(tensor) != before:
                raise changed_after_recording(tensor)
        if self._closure:
            now = closed_over(self.callee.function)
            for name, before in self._closure.items():
                if now.get(name) is not before and Whole(now.get(name)) != Whole(before):
                    raise RuntimeError(
                        f"an operation reads the variable {name!r}, which was given another value "
                        "after the call. Operations run later, so pass it as an argument."
                    )

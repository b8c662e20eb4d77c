"""Run a user's batched function on a batch, and hold its results to what was promised."""

import dis
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from treefold._autobatch.constants import changed_after_recording
from treefold._autobatch.context import INSIDE_OPERATION, context
from treefold._autobatch.pending import settle
from treefold._autobatch.spec import Spec, Whole, build, packager, show, slots, wholes
from treefold._autobatch.structure import split
from treefold._engine.internals import version, without_function_modes
from treefold._engine.mode import Mode
from treefold._engine.signature import Batch, RowType, Signature


class Callee(NamedTuple):
    """An operation, apart from any wrapper: two wrappers around one module are one operation."""

    function: Callable[..., Any]
    label: str | None = None


class Outcome(NamedTuple):
    """What a probe found that calls with one signature do."""

    results: Spec
    overwrites: tuple[int, ...] = ()
    """The argument slots that are written to. Their new values follow the results."""


class ChangedOutcome(RuntimeError):
    """An operation did not do what it did when it was probed."""


def call(callee: Callee, arguments: Spec, batch: Batch) -> tuple[Spec, list[Tensor]]:
    """Call the function, and return the spec and the tensors of its results."""
    if not batch.tensors:
        raise TypeError(
            "an operation needs at least one tensor or number among its arguments, "
            "or it cannot tell how many rows to return"
        )
    kwargs, *args = build(arguments, iter(batch.tensors))
    tensors: list[Tensor] = []
    before, context.recorder = context.recorder, INSIDE_OPERATION
    try:
        result = callee.function(*args, **kwargs)
        with without_function_modes():
            return _describe(result, batch, tensors), tensors
    finally:
        context.recorder = before


def _describe(result: Any, batch: Batch, tensors: list[Tensor]) -> Spec:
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
        return tuple, *[_describe(item, batch, tensors) for item in result]
    if result is None:
        return Whole(None)
    if parts := split(result):
        return parts[0], *[_describe(item, batch, tensors) for item in parts[1]]
    raise TypeError(
        "an operation must return tensors or None, alone or in tuples, dataclasses and dicts, "
        f"not {type(result).__name__}"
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
        arguments = slots(spec)
        results = slots(outcome.results) + tuple(arguments[i] for i in outcome.overwrites)
        super().__init__(arguments, results, 0, mode)
        self.callee, self.spec, self.outcome, self._name = callee, spec, outcome, name
        self.types = tuple(slot.type for slot in results)
        self.package = packager(outcome.results)
        self._shared = [(x, version(x)) for x in wholes(spec) if isinstance(x, Tensor)]
        self._closure = closed_over(callee.function)

    @property
    def name(self) -> str:
        return self._name(self.callee)

    def run(self, batch: Batch) -> Sequence[Tensor]:
        self._require_unchanged()
        given, overwrites = batch.tensors, self.outcome.overwrites
        if overwrites:
            copies = [x.clone() if i in overwrites else x for i, x in enumerate(given)]
            batch = batch._replace(tensors=copies)
        results, tensors = call(self.callee, self.spec, batch)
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

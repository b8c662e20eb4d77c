"""Run a batch in lockstep, for as long as that works and costs less than the tape."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treefold._ir.containers import leaves, map_leaves
from treefold._ir.reason import Cause, Reason
from treefold._journal import current, note
from treefold._lockstep.columns import Handle, Opaque, Store, columns_of, gather
from treefold._lockstep.objects import PLAIN, HeldObject, Lifter, holding
from treefold._lockstep.walker import Programs, Walker
from treefold._model.base import ModelBase
from treefold._model.examples import Each, Examples
from treefold._model.experience import cost_of
from treefold._model.results import without_steps
from treefold._ops.context import switched
from treefold._ops.namespace import Namespace
from treefold._ops.target import unmarked
from treefold._ragged.ragged import as_group
from treefold._record.recorder import Job
from treefold._run.tally import Tally
from treefold._state.effects import Refused
from treefold._torch.calls import Kwargs
from treefold._tuning import counts, thresholds

_MAX_FAILURES = 3  # batches in a row


class InLockstep(NamedTuple):
    """A journal entry: the batch ran in lockstep, or else why it did not."""

    obstacle: Reason | None


class Lockstep:
    """What a model has learned about running in lockstep, under one setting of its flags."""

    def __init__(self) -> None:
        self._programs: Programs = {}
        self._obstacle: Reason | None = None
        self._failures = 0
        self._on_tape: dict[int, float] = {}  # by the number of bits in the batch's size
        self._is_slower: dict[int, bool] = {}

    @staticmethod
    def of(namespace: Namespace) -> "Lockstep":
        return namespace.learned.of(Lockstep, key=namespace.flags())

    def note_tape(self, job: Job, examples: int, traced_whole: int) -> None:
        """Count a recorded batch, of whose examples so many were one traced call.

        Lockstep is for batches in which any was not, and they made several calls.
        """
        executor, tally = job.executor, job.executor.tally
        is_special = executor.backend or executor.max_rows or tally.beats_any_loop
        is_usual = job.traces and tally.recorders == 1 and not is_special
        if is_usual and traced_whole < examples < tally.calls:
            self._on_tape[examples.bit_length()] = _dearness(tally)
        if self._obstacle:
            note(InLockstep(self._obstacle))

    def forget(self, examples: int) -> None:
        """Note that a batch of this size has needed no tape after all."""
        del self._on_tape[examples.bit_length()]

    def is_wanted(self, examples: int) -> bool:
        size = examples.bit_length()
        return not self._obstacle and size in self._on_tape and not self._is_slower.get(size)

    def is_untried(self, examples: int) -> bool:
        return self.is_wanted(examples) and examples.bit_length() not in self._is_slower

    def run(self, model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs) -> object:
        """Return the batch's result, or else `NotImplemented`, with nothing done."""
        entries = current.journal.entries if current.journal else []
        before, tally, size = len(entries), job.executor.tally, len(examples).bit_length()
        try:
            with switched(setting=job.setting), closing(Lifter(Store())) as lifter:
                finish = _walk(model, job, self._programs, lifter, examples, kwargs)
        except (Refused, Exception) as error:  # the tape raises an example's error, and names it
            if thresholds.is_strict and not isinstance(error, Refused | Opaque):
                raise
            self._failures += 1
            if isinstance(error, Refused):
                self._obstacle = error.reason
            elif isinstance(error, Opaque):
                self._obstacle = Reason(
                    Cause.ARGUMENT, "tests, loops over or takes an unusual object"
                )
            elif self._failures >= _MAX_FAILURES:
                self._obstacle = Reason(Cause.OTHER, "has raised an error in several batches")
            del entries[before:]
            tally.clear()
            return NotImplemented
        self._failures, counts.lockstep_batches = 0, counts.lockstep_batches + 1
        self._is_slower[size] = (
            _dearness(tally) > self._on_tape[size] * thresholds.lockstep_dearness
        )
        note(InLockstep(None))
        return finish()


def _dearness(tally: Tally) -> float:
    return cost_of(tally) / max(tally.in_loop, 1)


def _walk(
    model: ModelBase,
    job: Job,
    programs: Programs,
    lifter: Lifter,
    examples: Examples,
    kwargs: Kwargs,
) -> Callable[[], object]:
    """Run the examples, and return what puts their results together."""
    store = lifter.store
    own = {name: x.items for name, x in kwargs.items() if type(x) is Each}
    shared = {name: lifter.shared(x) for name, x in kwargs.items() if name not in own}
    lifter.add_tensors([examples, own])
    calls = [
        (
            [*map(lifter.lift, x)],
            {
                name: shared[name] if name in shared else lifter.lift(own[name][i])
                for name in kwargs
            },
        )
        for i, x in enumerate(examples)
    ]
    walker = Walker(job, programs, lifter, len(examples))
    returned = walker.call(unmarked(model._function), [*range(len(examples))], calls)
    job.executor.tally.packed += len(examples)
    if model._stack and (stacked := _stacked(store, returned)) is not None:
        return lambda: stacked
    results = _real(store, returned)
    return lambda: without_steps(model._collect, job.setting, model._forms, results)


def _stacked(store: Store, returned: Sequence[Any]) -> Tensor | None:
    """Return the batch's result, if each example has returned one tensor and all are alike."""
    columns = columns_of(returned) if set(map(type, returned)) == {Handle} else ()
    if len({x.pattern for x in columns}) != 1 or any(x.is_group for x in columns):
        return None
    x, numbers = gather(returned)
    if x.shapes.varying:
        return None
    rows = x.rows.clone(memory_format=torch.contiguous_format)
    return store.liveness.returned([numbers], [rows])[0] if rows.requires_grad else rows


def _real(store: Store, returned: Sequence[Any]) -> list[object]:
    """Return the examples' results with real objects in place of the stand-ins."""
    by_pattern, tensors = defaultdict[object, list[Handle]](list), dict[int, Tensor]()
    for x in {
        id(x): x for x in leaves(list(returned)) if type(x) is Handle and x._source is None
    }.values():
        by_pattern[x._column.pattern, x._column.is_group].append(x)
    for values in by_pattern.values():
        column, numbers = gather(values)
        own = [x.clone(memory_format=torch.contiguous_format) for x in column.unbind()]
        own = store.liveness.returned(numbers.tolist(), own) if own[0].requires_grad else own
        pairs = zip(values, own, strict=True)
        tensors |= {id(x): as_group(y) if x._column.is_group else y for x, y in pairs}

    def real(x: Any) -> object:
        if type(x) is Handle:
            return tensors[id(x)] if x._source is None else x._source
        if type(x) is not HeldObject and type(x) not in PLAIN:
            raise Refused(Reason(Cause.OTHER, f"returns a {type(x).__name__}"))
        return holding(x).value if type(x) is HeldObject else x

    return [map_leaves(real, x) for x in returned]

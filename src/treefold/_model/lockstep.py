"""Run examples in lockstep, for as long as that works and costs less than the tape."""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from treefold._ir.containers import leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.reason import Cause, Reason
from treefold._journal import current, note
from treefold._lockstep.abreast import StartAgain
from treefold._lockstep.callees import Programs
from treefold._lockstep.columns import Store
from treefold._lockstep.handles import Opaque
from treefold._lockstep.history import History, careful_store, hand_out
from treefold._lockstep.objects import Lifter
from treefold._lockstep.outside import Call, RealCalls
from treefold._lockstep.regions import Regions
from treefold._lockstep.results import HandOut, real_results, stacked_result
from treefold._lockstep.variables import Group, Vector, each_of, merged
from treefold._lockstep.walker import Walker
from treefold._model.base import ModelBase
from treefold._model.examples import Each, Examples, arguments_of
from treefold._model.experience import cost_of
from treefold._model.garbage import aging_slowly
from treefold._model.results import without_steps
from treefold._ops.context import switched
from treefold._ops.namespace import Namespace
from treefold._ragged.arrays import Ints, ints
from treefold._record.recorder import Job
from treefold._run.rerun import draws_of, set_draws
from treefold._run.tally import Tally
from treefold._state.effects import Refused
from treefold._torch.calls import Kwargs
from treefold._tuning import counts, thresholds
from treefold._weave.weave import Invocation

_MAX_FAILURES = 3  # batches in a row
_CAREFUL_BATCHES = 32  # that follow their dead calls at once, after one has had to be made again
_MAX_STARTS = 24
_MAX_RUNS = 4  # of one batch that draws, until it has nothing more to learn
_TURNS_IN_ROUND, _MANY_TRACES = 4, 3
_MAX_SPREAD, _SMALL = 16, 16  # times the median example's numbers, or at least times so many
_FEW_PAUSES = 2  # by each example
_SEEN_CALLS = 16  # by each example, from which code that records nothing is worth a try


class InLockstep(NamedTuple):
    """A journal entry: the batch ran in lockstep, or else why it did not."""

    obstacle: Reason | None


class Lockstep:
    """What a model has learned about lockstep, in batches or in streams, under its present flags.

    It is learned anew for each size of batch, to within a factor of two.
    """

    def __init__(self) -> None:
        self.programs = Programs()
        self.has_many_traces = False
        """Whether the model is traced whole, but goes so many ways that each repeats much work."""
        self._obstacle: Reason | None = None
        self._failures = self._careful = 0
        self._has_replayed = threading.Event()  # set by backward, whose graph must not lead here
        self._is_marked = False  # whether its examples call `td.batched` code
        self._on_tape: dict[int, float] = {}  # by the number of bits in the batch's size
        self._is_slower: dict[int, bool] = {}

    @staticmethod
    def of(namespace: Namespace, is_stream: bool = False) -> "Lockstep":
        return namespace.learned.of(Lockstep, key=(namespace.flags(), is_stream))

    def note_tape(self, job: Job, examples: int, traced_whole: int, size: int) -> None:
        """Count so many recorded examples, of which some were one traced call.

        Lockstep is for those that were not, and that made several calls.
        """
        executor, tally = job.executor, job.executor.tally
        # Marked code is at its best on a tape, unless its examples keep waiting for values.
        reads_often = size > 0 and tally.pauses > _FEW_PAUSES * examples
        is_special = executor.max_rows or (tally.is_for_batch and not reads_often)
        self.programs.may_recurse |= reads_often
        self._is_marked |= tally.is_for_batch and reads_often
        is_usual = job.traces and not is_special
        if (
            is_usual
            and tally.recorders <= 1
            and not tally.calls
            and tally.plans >= tally.steps >= _MANY_TRACES
        ):
            self.has_many_traces = True
        # Code without weights is not recorded, but its torch calls have been seen.
        calls = tally.calls or tally.seen_calls // _SEEN_CALLS
        if tally.recorders > 1:  # they share state, which may be attributes that each one resets
            if is_usual and size > 0:
                self._on_tape[size.bit_length()] = math.inf
        elif is_usual and (traced_whole < examples < calls or self.has_many_traces):
            self._on_tape[size.bit_length()] = self._dearness(tally, size)
        if self._obstacle:
            note(InLockstep(self._obstacle))

    def note_success(self, tally: Tally, size: int, has_drawn: bool = False) -> None:
        """Compare lockstep's cost with the tape's. A model that draws must keep to one of them."""
        self._failures, bits = 0, size.bit_length()
        tally.is_for_batch |= self._is_marked
        if not (has_drawn and bits in self._is_slower):
            limit = self._on_tape.get(bits, math.inf) * thresholds.lockstep_dearness
            self._is_slower[bits] = self._dearness(tally, size) > limit

    def _dearness(self, tally: Tally, size: int) -> float:
        """Return a batch's cost for its work. A tape cannot count that inside marked code."""
        return cost_of(tally) / max(size if self._is_marked else tally.in_loop, 1)

    def note_failure(self, error: BaseException) -> None:
        """Learn from what has ended a run. The tape raises an example's error, and names it."""
        if thresholds.is_strict and not isinstance(error, Refused | Opaque | NeedsLoop):
            raise error
        self._failures += 1
        if isinstance(error, Refused):
            self._obstacle = error.reason
        elif isinstance(error, Opaque):
            self._obstacle = Reason(Cause.ARGUMENT, "tests, loops over or takes an unusual object")
        elif self._failures >= _MAX_FAILURES:
            self._obstacle = Reason(Cause.OTHER, "has raised an error in several batches")

    def forget(self, size: int) -> None:
        """Note that batches of this size are to do without lockstep, until the tape asks again."""
        self._on_tape.pop(size.bit_length(), None)

    def rule_out(self, size: int) -> None:
        self._is_slower[size.bit_length()] = True

    def is_wanted(self, size: int) -> bool:
        bits = size.bit_length()
        is_due = bits in self._on_tape or thresholds.is_lockstep_first
        return is_due and not self._obstacle and not self._is_slower.get(bits)

    def is_unknown(self, size: int) -> bool:
        return not self._obstacle and size.bit_length() not in self._is_slower

    def is_untried(self, size: int) -> bool:
        return self.is_wanted(size) and self.is_unknown(size)

    def run(self, model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs) -> object:
        """Return the batch's result, or else `NotImplemented`, with nothing done.

        What a batch draws depends on how it is cut into steps. So one that has learned anything
        about that runs again, and a seed gives the same draws in every batch.
        """
        entries = current.journal.entries if current.journal else []
        before, tally, draws = len(entries), job.executor.tally, draws_of(job.setting.device)
        for runs in itertools.count(1):
            batch, is_done = _Batch(model, job, examples, kwargs), False
            try:
                with aging_slowly():
                    finish = batch.run(self.programs, *self._store())
                if not (batch.has_drawn and tally.probes) or runs >= _MAX_RUNS:
                    counts.lockstep_batches += 1
                    self.note_success(tally, len(examples), batch.has_drawn)
                    note(InLockstep(None))
                    is_done = True
                    break
            except StartAgain:
                if runs >= _MAX_STARTS:  # as when each run makes its functions anew
                    self._obstacle = Reason(
                        Cause.OTHER, "has many loops that must keep their order"
                    )
                    return NotImplemented
            except (Refused, NeedsLoop, Exception) as error:
                self.note_failure(error)
                return NotImplemented
            finally:
                batch.close(undo=not is_done)
                if not is_done:
                    set_draws(draws)
                    del entries[before:]
                    tally.clear()
        return finish()

    def _store(self) -> tuple[Store, HandOut]:
        if not torch.is_grad_enabled():
            return Store(), hand_out
        if self._has_replayed.is_set():
            self._has_replayed.clear()
            self._careful = _CAREFUL_BATCHES
        if self._careful:
            self._careful -= 1
            return careful_store(), hand_out
        history = History(self._has_replayed.set)
        return history.store(), history.hand_out


def _by_size(examples: Examples) -> list[Ints]:
    """Part the examples, so that any huge ones walk by themselves.

    Whenever a group changes, its tensors are copied, and backward may keep each copy.
    """
    sizes = ints([sum([x.numel() for x in leaves(own) if type(x) is Tensor]) for own in examples])
    is_huge = sizes > _MAX_SPREAD * max(np.median(sizes), _SMALL)
    return [own for x in (~is_huge, is_huge) if len(own := x.nonzero()[0])]


class _Batch:
    """One try at running a batch in lockstep."""

    def __init__(self, model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs) -> None:
        self._model, self._job, self._examples, self._kwargs = model, job, examples, kwargs
        arguments = map(partial(arguments_of, examples, kwargs), range(len(examples)))
        self._outside = RealCalls(model._sharing(job.namespace), arguments, job.setting.device)
        self._walker: Walker | None = None
        self.has_drawn = False

    def run(self, programs: Programs, store: Store, hand_out: HandOut) -> Callable[[], object]:
        """Run the examples, and return what puts their results together."""
        model, job, outside, count = self._model, self._job, self._outside, len(self._examples)
        self._lifter = lifter = Lifter(store, outside.watch)
        store.lend, regions = outside.lend, Regions(job, lifter, programs.attributes)
        with switched(setting=job.setting):
            calls, walker = self._calls(lifter), Walker(programs, lifter, outside)
            self._walker, parts = walker, list[tuple[Ints, Vector]]()
            for own in _by_size(self._examples):
                group = Group(own.tolist())
                given = [calls[i] for i in group]
                ((_, found),) = walker.walk(job, regions, model._function, group, given)
                parts.append((own, found))
        returned = merged(parts, count)
        outside.verify(lifter)
        self.has_drawn = regions.has_drawn
        job.executor.tally.packed += count
        left = walker.attributes.last_values()
        if (
            model._stack
            and not left
            and (stacked := stacked_result(returned, hand_out)) is not None
        ):
            return lambda: stacked
        returned = [*each_of(returned, count), left] if left else returned
        results: list[Any] = real_results(returned, count + bool(left), hand_out)

        def finish() -> object:
            walker.attributes.leave(results.pop() if left else ())
            return without_steps(model._collect, job.setting, model._forms, results)

        return finish

    def _calls(self, lifter: Lifter) -> list[Call]:
        kwargs, examples = self._kwargs, self._examples
        own = {name: x.items for name, x in kwargs.items() if type(x) is Each}
        shared = {name: lifter.shared(x) for name, x in kwargs.items() if name not in own}
        lifter.add_tensors(leaves([examples, own]))
        keywords = [
            {name: lifter.lift(own[name][i]) if name in own else shared[name] for name in kwargs}
            for i in range(len(examples) if own else 0)
        ] or [shared] * len(examples)
        return [(None, [*map(lifter.lift, x)], y) for x, y in zip(examples, keywords, strict=True)]  # type: ignore[misc]

    def close(self, undo: bool) -> None:
        if self._walker:
            self._walker.close()
        if undo:
            self._outside.undo()
        self._outside.close()
        self._lifter.forget()


class SteppedStream:
    """The examples of a stream that are in progress in lockstep. No code runs for real there."""

    def __init__(self, model: ModelBase, lockstep: Lockstep) -> None:
        self._model, self.lockstep, self.tally = model, lockstep, Tally()
        self._lifter = Lifter(Store(), _refuse_arrays)
        self._walker = Walker(lockstep.programs, self._lifter, None, _TURNS_IN_ROUND)
        self._slots: dict[int, int] = {}  # the index of each example, by its number in the walker
        self._started = 0

    def __len__(self) -> int:
        return len(self._slots)

    def cancel(self, indices: Iterable[int]) -> None:
        numbers = {number for number, index in self._slots.items() if index in indices}
        self._walker.cancelled |= numbers
        self._slots = {number: x for number, x in self._slots.items() if number not in numbers}

    def advance(self, job: Job, new: Mapping[int, Invocation]) -> dict[int, object] | None:
        """Start some examples, run one round, and return the results of those that have ended.

        It returns None if all those in progress must start again in another way.
        """
        lifter, draws, job.executor.tally = self._lifter, draws_of(job.setting.device), self.tally
        group = Group([*range(self._started, self._started + len(new))])
        self._slots.update(zip(group, new, strict=True))
        self._started += len(new)
        try:
            lifter.add_tensors(leaves([list(x.args) for x in new.values()]))
            calls = [
                (None, [*map(lifter.lift, args)], {k: lifter.lift(x) for k, x in kwargs.items()})
                for args, kwargs in new.values()
            ]
            with switched(setting=job.setting):
                regions = Regions(job, lifter, self.lockstep.programs.attributes)
                ended = self._walker.walk(job, regions, self._model._function, group, calls)  # type: ignore[arg-type]
            if regions.has_drawn:  # a seed must give what it does in a stream that is recorded
                raise Refused(Reason(Cause.OTHER, "draws random numbers"))
            results = [(x, real_results(y, len(x), hand_out)) for x, y in ended]
        except (Refused, NeedsLoop, Exception) as error:
            set_draws(draws)
            self.lockstep.note_failure(error)
            return None
        finally:
            lifter.forget()
        counts.lockstep_rounds += 1
        self.tally.plans += 1  # as a round costs about as much
        self.tally.packed += 2 * len(new)
        pairs = [pair for x, own in results for pair in zip(x, own, strict=True)]
        return {self._slots.pop(number): x for number, x in pairs}


def _refuse_arrays() -> NoReturn:
    raise Refused(Reason(Cause.OTHER, "uses NumPy's arrays in a stream"))

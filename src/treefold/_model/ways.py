"""Choose how a batch runs. `run_batch` takes the first of these ways that suits it.

1. A model that is one traced call, with a known trace, runs that trace without a tape.
2. Weaves that are still current are merged into a tape.
3. Examples that have shared too little work lately run as a plain loop.
4. All others are recorded. The `Driver` loops over those that turn out to depend on each other.

Recording costs more than a plain call. So after batches of plain torch calls that shared hardly any
work, the next batches of that size are plain loops, and then it tries again. Only rounding may show
the change, so a model that draws random numbers stays batched: a loop draws in another order.

A `Schedule` has had this choice made ahead. It comes here only if its plan no longer fits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from treefold._auto.choices import Way
from treefold._auto.recorder import choice_for_model, choices_for, traced_where_it_pays
from treefold._device.random_state import RandomState
from treefold._device.transfers import HOST
from treefold._eager.recorder import EagerRecorder
from treefold._eager.traced_calls import Declined, Scope
from treefold._ir.outcome import ChangedOutcome
from treefold._ir.reason import Cause, Reason
from treefold._journal import current, note
from treefold._model.base import MAX_CALLS, ModelBase, is_on_host
from treefold._model.collation import Schedule
from treefold._model.columns import differ_in_form
from treefold._model.driver import Driver, Looped
from treefold._model.examples import (
    Each,
    Examples,
    arguments_of,
    column_of,
    for_example,
    has_weaves,
)
from treefold._model.whole import Whole
from treefold._model.woven import Unwoven, run_weaves
from treefold._ops.context import switched
from treefold._ops.namespace import Namespace
from treefold._ops.target import Marked, Target
from treefold._pause.isolation import Arguments
from treefold._pause.sharing import Sharing
from treefold._record.advice import warn_once
from treefold._record.recorder import Job
from treefold._torch.calls import Kwargs
from treefold._torch.frames import users_line
from treefold._torch.internals import may_be_checkpointed

# Costs, in the calls of a loop. They are about a third of the true ones, to favour batching.
_STEP, _PLAN, _READ, _PROBE, _WITHOUT_SHORTCUT = 3, 7, 3, 50, 2
_WEIGHTS_PER_CALL = 15_000  # numbers that a loop goes through in the time of a call
_MIN_COST, _MAX_LOSS = 100, 400  # less takes no time either way
_WARM_UP = 4  # batches, in which any model meets new kinds of call
_LOOPS = 63  # which spreads the cost of each try thinly


class Experience:
    """What a model's last recorded batches say about the next ones."""

    def __init__(self) -> None:
        self.loops = 0
        """How many more batches are to run as loops."""
        self._examples = self._batches = 0
        self._loss = 0.0  # of the last futile batches, less the gain of the one before them

    def note(self, recorder: EagerRecorder) -> bool:
        """Count a batch that has run, and tell whether the next ones had better be loops."""
        examples, tally = len(recorder.examples), recorder.evaluator.executor.tally
        cost = _STEP * tally.steps + _PLAN * tally.plans + _READ * tally.reads
        self._batches += 1
        if self._batches > _WARM_UP:
            cost += _PROBE * recorder.signatures.probes
            cost += _WITHOUT_SHORTCUT * recorder.torch_calls.without_shortcut
        loss = cost - tally.calls - tally.spared / _WEIGHTS_PER_CALL
        is_futile = loss > 0 and cost >= _MIN_COST and not tally.has_operations
        self._loss = self._loss + loss if is_futile else min(loss, 0)
        self.loops, self._examples = _LOOPS * (self._loss >= _MAX_LOSS), examples
        return self.loops > 0

    def says_to_loop(self, examples: int) -> bool:
        return self.loops > 0 and 0 < examples < 2 * self._examples


def run_batch(
    model: ModelBase, examples: Examples, kwargs: Kwargs, scratch: dict[object, Any] | None = None
) -> Any:
    """Run a batch and return its result. Blocks start from the values in `scratch`."""
    function, is_check = model._function, bool(current.journal and current.journal.is_for_check)
    job = model._job(examples, len(examples), may_fuse=not is_check)
    # What earlier batches taught must not send a checkpoint's two runs different ways.
    may_adapt = not (is_check or may_be_checkpointed())
    is_woven = has_weaves(examples)
    if whole := None if is_woven else _as_one_call(model, job, examples, kwargs):
        may_skip_tape = may_adapt and not model._max_rows and (model._forms or not model._stack)
        if may_skip_tape and (result := whole.run(model)) is not NotImplemented:
            return result
    run = for_example(traced_where_it_pays(function) if job.traces else function, examples, kwargs)
    arguments: Arguments = partial(arguments_of, examples, kwargs)
    try:
        with switched(scratch=scratch or {}):
            if is_woven:
                found = run_weaves(model, job, examples, kwargs, model._collect)
                if type(found) is not Unwoven:
                    return found
                calls, job = found.calls, job._replace(executor=job.executor.afresh())
                run, arguments = lambda i: calls[i].of(function)(), calls.__getitem__
            driver = Driver(model, job, run, arguments, len(examples))
            driver.sizes = whole.columns.sizes if whole and whole.columns else ()
            if may_be_checkpointed():
                driver.sharing = Sharing(function)
            # A loop counts more calls than a tape does, so it needs a high limit.
            is_limited = (model._max_calls or MAX_CALLS) < MAX_CALLS or model._device
            if may_adapt and is_on_host(job.setting) and not (is_limited or is_woven):
                return _loop_or_record(driver, job.namespace)
            return driver.run()
    except ChangedOutcome:
        model._forget_outcomes()
        raise


def _as_one_call(model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs) -> Whole | None:
    """Look at the examples as calls of the model's own function, if that may be traced."""
    function = model._function
    if isinstance(function, Marked):
        is_wanted = function._target.is_traced and (model._stack or not torch.is_grad_enabled())
        return (
            Whole(function._target, job, examples, kwargs, False)
            if is_wanted and examples
            else None
        )
    choice = choice_for_model(choices_for(job.namespace), function) if job.traces else None
    if not (choice and examples and choice.way is Way.TRACED):
        return None
    if choice.served and torch.is_grad_enabled() and not model._stack:
        return None
    whole = Whole(Target(function, is_traced=True), job, examples, kwargs, True)
    if not (whole.columns or choice.served) and differ_in_form(examples, kwargs):
        reason = Reason(Cause.MANY_KINDS, "is given examples that differ in form")
        choice.note(Declined(reason, Scope.ALWAYS))
    return whole


def _loop_or_record(driver: Driver, namespace: Namespace) -> object:
    """Run a batch as the model's experience of its last ones says, and add to that experience."""
    flags = tuple(x.training for x in namespace.modules())
    experience = namespace.learned.of(Experience, key=flags)
    is_loop = experience.says_to_loop(driver.count)
    if current.journal:  # whose reader is also to see the steps that were not worth taking
        if is_loop:
            note(Looped("they share too little work in these steps"))
        return driver.run()
    experience.loops -= 1
    random = RandomState.capture(HOST)
    result = driver.run_as_loop() if is_loop else driver.run()
    is_futile = driver.recorder and experience.note(driver.recorder)
    if (is_loop or is_futile) and RandomState.capture(HOST) != random:
        experience.loops = 0
    if is_futile:
        then = "it will run as a plain loop" if experience.loops else "a loop would be faster"
        advice = f"the examples of the model at {users_line()} share so little work that {then}"
        warn_once(namespace.learned, range(driver.count), lambda: advice)
    return result


def batch_of(args: Sequence[object], kwargs: Kwargs) -> tuple[Examples, Kwargs]:
    """Split a model's arguments into each example's positional ones, and the keywords."""
    if args and isinstance(schedule := args[0], Schedule):
        if len(args) > 1 or kwargs:
            raise TypeError(
                "a schedule holds all its arguments already; give them to model.collate"
            )
        args, kwargs = [schedule._opened()], schedule._kwargs
    columns = [column_of(arg, f"argument {position}") for position, arg in enumerate(args)]
    counts = [*map(len, columns), *(len(x.items) for x in kwargs.values() if type(x) is Each)]
    if not counts:
        raise TypeError(
            "the model needs a batch: a positional argument with one item per example, or a "
            "keyword with td.each"
        )
    if len(set(counts)) > 1:
        raise ValueError(f"the arguments have different numbers of examples: {counts}")
    return list(zip(*columns, strict=True)) if columns else [()] * counts[0], kwargs

"""Choose how a batch runs. `run_batch` takes the first of these ways that suits it.

1. Examples whose batches have lately cost more than a loop run as a plain loop.
2. A model that loops or branches, and has been recorded once, runs in lockstep if it can.
3. A model that is one traced call, with known traces, runs those without a tape.
4. Weaves that are still current are merged into a tape.
5. All others are recorded. The `Driver` loops over those that turn out to depend on each other.

A `Schedule` has had this choice made ahead. It comes here only if its plan no longer fits.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from treefold._auto.choices import Way
from treefold._auto.recorder import choice_for_model, choices_for, traced_where_it_pays
from treefold._device.random_state import RandomState
from treefold._device.transfers import HOST
from treefold._eager.traced_calls import Declined, Scope
from treefold._ir.outcome import ChangedOutcome
from treefold._ir.reason import Cause, Reason
from treefold._journal import current, note
from treefold._model.base import ModelBase
from treefold._model.collation import Schedule
from treefold._model.columns import differ_in_form
from treefold._model.driver import Driver, Looped, run_as_python
from treefold._model.examples import (
    Each,
    Examples,
    arguments_of,
    column_of,
    for_example,
    has_weaves,
)
from treefold._model.experience import Experience
from treefold._model.lockstep import Lockstep
from treefold._model.results import without_steps
from treefold._model.whole import WholeBatch
from treefold._model.woven import Unwoven, run_weaves
from treefold._ops.context import switched
from treefold._ops.target import Marked, Target
from treefold._pause.isolation import Arguments
from treefold._pause.sharing import Sharing
from treefold._record.advice import warn_once
from treefold._record.recorder import Job
from treefold._torch.calls import Kwargs
from treefold._torch.frames import users_line
from treefold._torch.internals import may_be_checkpointed
from treefold._tuning import thresholds


def run_batch(
    model: ModelBase, examples: Examples, kwargs: Kwargs, scratch: dict[object, Any] | None = None
) -> Any:
    """Run a batch and return its result. Blocks start from the values in `scratch`."""
    is_check, count = bool(current.journal and current.journal.is_for_check), len(examples)
    job, is_woven = model._job(examples, count, may_fuse=not is_check), has_weaves(examples)
    # What earlier batches taught must not send a checkpoint's two runs different ways.
    may_adapt = not (is_check or is_woven or may_be_checkpointed())
    if not (may_adapt and model._may_loop(job.setting)):
        return _batched(model, job, examples, kwargs, scratch, may_adapt)[0]
    experience, lockstep = Experience.of(job.namespace), Lockstep.of(job.namespace)
    random = RandomState.capture(job.setting.device) if experience.is_in_doubt(count) else None
    # Lockstep gets one try even if the tape has lost to the loop.
    has_lost = experience.says_to_loop(count)
    is_loop = has_lost and not lockstep.is_untried(count)
    may_loop = not current.journal  # a report also shows the steps that were not worth taking
    result = NotImplemented if is_loop and may_loop else _stepped(model, job, examples, kwargs)
    if result is NotImplemented and has_lost and may_loop:
        result = _looped(model, job, examples, kwargs, experience)
        experience.note_loop(count, count, RandomState.capture(job.setting.device) != random)
        return result
    if result is NotImplemented:
        result, job = _recorded(model, job, examples, kwargs, scratch, random)
    if is_loop:
        note(Looped("they share too little work in these steps"))
    elif not current.journal:
        tally = job.executor.tally
        has_drawn = random is not None and RandomState.capture(job.setting.device) != random
        loss = experience.note(tally, count, job.setting.device, has_drawn or random is None)
        if has_drawn and loss >= thresholds.loss_before_loop and (tally.steps or tally.regions):
            _warn_of_loop(job, examples, "a loop would be faster")
    return result


def _stepped(model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs) -> object:
    """Return the batch's result if lockstep is wanted and works, or else `NotImplemented`."""
    lockstep, count = Lockstep.of(job.namespace), len(examples)
    may_be_whole = lockstep.is_untried(count) and not lockstep.has_many_traces
    whole = _as_one_call(model, job, examples, kwargs) if may_be_whole else None
    if whole and (result := whole.run(model)) is not NotImplemented:
        lockstep.forget(count)  # its first calls only filled caches
        lockstep.note_tape(job, count, count, count)  # which may yet find it has too many traces
        return result
    if lockstep.is_wanted(count):
        return lockstep.run(model, job, examples, kwargs)
    return NotImplemented


def _recorded(
    model: ModelBase,
    job: Job,
    examples: Examples,
    kwargs: Kwargs,
    scratch: dict[object, Any] | None,
    random: RandomState | None,
) -> tuple[object, Job]:
    """Run a batch without lockstep, and learn whether the next should try that.

    Lockstep draws in another order, and a seed must give the same draws in every batch. So a model
    that draws runs this very batch again in lockstep, or else never does. `random` is the state of
    the generators before it. The job that gave the result is returned with it.
    """
    lockstep, count, tally = Lockstep.of(job.namespace), len(examples), job.executor.tally
    choice = choice_for_model(choices_for(job.namespace), model._function)
    before, is_new = choice.served, lockstep.is_unknown(count)
    result, has_left_no_trace = _batched(
        model, job, examples, kwargs, scratch, True, random if is_new else None
    )
    is_marked = isinstance(model._function, Marked)
    traced_whole = count - tally.inlined if is_marked else choice.served - before
    lockstep.note_tape(job, count, traced_whole, count)
    if (
        not lockstep.is_untried(count)
        or (after := RandomState.capture(job.setting.device)) == random
    ):
        return result, job
    if current.journal or random is None:
        lockstep.forget(count)
        return result, job
    if has_left_no_trace and traced_whole < count / 2:
        random.restore()
        again = model._job(examples, count)
        found = lockstep.run(model, again, examples, kwargs)
        if found is not NotImplemented and lockstep.is_wanted(count):
            return found, again
        after.restore()
    lockstep.rule_out(count)
    return result, job


def _looped(
    model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs, experience: Experience
) -> object:
    if experience.has_lost_much(count := len(examples)):
        _warn_of_loop(job, examples, "it will run as a plain loop")
    with switched(scratch={}):
        run = for_example(model._function, examples, kwargs)
        returned = run_as_python(run, range(count), count, job.setting, job.max_calls)
    return without_steps(model._collect, job.setting, model._forms, returned)


def _warn_of_loop(job: Job, examples: Examples, then: str) -> None:
    advice = "the examples of the model at {} share so little work that {}"
    warn_once(job.namespace.learned, examples, lambda: advice.format(users_line(), then))


def _batched(
    model: ModelBase,
    job: Job,
    examples: Examples,
    kwargs: Kwargs,
    scratch: dict[object, Any] | None,
    may_adapt: bool,
    random: RandomState | None = None,
) -> tuple[object, bool]:
    """Return the result, and whether the batch has left no trace but draws since `random`."""
    function, is_woven, tally = model._function, has_weaves(examples), job.executor.tally
    whole = None if is_woven else _as_one_call(model, job, examples, kwargs)
    may_skip_tape = may_adapt and not model._max_rows
    if whole and may_skip_tape and (result := whole.run(model)) is not NotImplemented:
        return result, False
    run = for_example(traced_where_it_pays(function) if job.traces else function, examples, kwargs)
    arguments: Arguments = partial(arguments_of, examples, kwargs)
    try:
        with switched(scratch=scratch or {}):
            if is_woven:
                found = run_weaves(model, job, examples, kwargs, model._collect)
                if type(found) is not Unwoven:
                    return found, False
                calls, job = found.calls, job._replace(executor=job.executor.afresh())
                run, arguments = lambda i: calls[i].of(function)(), calls.__getitem__
            driver = Driver(model, job, run, arguments, len(examples))
            driver.sizes = whole.columns.sizes if whole and whole.columns else ()
            if may_be_checkpointed():
                driver.sharing = Sharing(function)
            driver.random, driver.keywords = random, kwargs
            may_loop = may_adapt and driver.sharing.has_loop and model._may_loop(job.setting)
            driver.may_give_up = may_loop and job.setting.device == HOST and not current.journal
            result = driver.run()
    except ChangedOutcome:
        model._forget_outcomes()
        raise
    if whole and may_skip_tape and tally.probes and tally.calls == len(examples):
        tally.clear()  # the next batches will need no tape, so this one says nothing of them
    return result, driver.has_only_drawn


def _as_one_call(
    model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs
) -> WholeBatch | None:
    """Look at the examples as calls of the model's own function, if that may be traced."""
    function = model._function
    if isinstance(function, Marked):
        is_wanted = function._target.is_traced
        return (
            WholeBatch(function._target, job, examples, kwargs, False)
            if is_wanted and examples
            else None
        )
    choice = choice_for_model(choices_for(job.namespace), function) if job.traces else None
    if not (choice and examples and choice.way is Way.TRACED):
        return None
    whole = WholeBatch(Target(function, is_traced=True), job, examples, kwargs, True)
    if not (whole.columns or choice.served) and differ_in_form(examples, kwargs):
        reason = Reason(Cause.MANY_KINDS, "is given examples that differ in form")
        choice.note(Declined(reason, Scope.ALWAYS))
    return whole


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

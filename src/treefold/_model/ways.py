"""Choose how a batch runs. `run_batch` takes the first of these ways that suits it.

1. A model that is one traced call, with a known trace, runs that trace without a tape.
2. Weaves that are still current are merged into a tape.
3. Examples that have shared too little work lately run as a plain loop.
4. All others are recorded. The `Driver` loops over those that turn out to depend on each other.

A `Schedule` comes before all these: if its plan still fits, only that is left to run.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

from treefold._ir.outcome import ChangedOutcome, StaleOperation
from treefold._ir.values import Setting
from treefold._journal import PLANNING, current, note, phase
from treefold._model.base import MAX_CALLS, ModelBase, is_on_host
from treefold._model.collation import Planned, Schedule
from treefold._model.driver import Collect, Driver
from treefold._model.examples import Each, Examples, arguments_of, batch_of, for_example, has_weaves
from treefold._model.results import Results
from treefold._model.stale import out_of_date, unwoven
from treefold._model.unbatched import Experience, Looped, Trial
from treefold._model.whole import run_whole
from treefold._ops.context import context, switched
from treefold._ops.namespace import Namespace
from treefold._ops.target import Kwargs, Marked
from treefold._pause.sharing import Sharing
from treefold._plan.layout import Layout
from treefold._plan.planner import make_plan
from treefold._record.advice import warn_once
from treefold._run.executor import Executor, as_list, type_of_column
from treefold._torch.internals import (
    may_be_checkpointed,
)
from treefold._torch.mode import current_mode
from treefold._weave.reads import first_change
from treefold._weave.weave import Invocation, Weave, merge_weaves, why_out_of_date
from treefold._weave.weaving import weave_batch


def run_batch(
    model: ModelBase,
    examples: Examples,
    kwargs: Kwargs,
    scratch: dict[Any, Any] | None = None,
    max_rows: int | None = None,
) -> Any:
    """Run a batch and return its result. `max_rows` replaces the model's, for `check`."""
    namespace, function = model._namespace(), model._function
    setting, journal = model._setting(namespace, examples), current.journal
    is_check = bool(journal and journal.is_for_check)
    fuser = None if is_check else model._fuser_for(namespace, setting)
    # What earlier batches taught must not send a checkpoint's two runs different ways.
    may_adapt = not (is_check or max_rows or may_be_checkpointed())
    is_one_call = model._stack and bool(model._forms and examples) and not model._max_rows
    if may_adapt and is_one_call and isinstance(function, Marked) and function._target.is_traced:
        result = run_whole(function._target, namespace, setting, examples, kwargs, fuser)
        if result is not NotImplemented:
            return result
    rows = max_rows or model._max_rows
    new_executor = partial(Executor, len(examples), setting.device, rows, fuser)
    run = for_example(function, examples, kwargs)
    arguments: Callable[[int], Iterable[object]] = partial(arguments_of, examples, kwargs)
    try:
        with switched(scratch=scratch or {}):
            if has_weaves(examples):
                if kwargs or not (causes := out_of_date(examples, namespace)):
                    try:
                        return _merge(model, examples, kwargs, namespace, setting, new_executor())
                    except StaleOperation as error:
                        causes = {0: str(error)}
                calls = unwoven(examples, causes, namespace)
                run, arguments = partial(_invoke, function, calls), calls.__getitem__
            driver = Driver(model, run, arguments, len(examples), setting, new_executor)
            if may_be_checkpointed():
                driver.sharing = Sharing(function)
            # A loop counts more calls than a tape does, so it needs a high limit.
            is_limited = (model._max_calls or MAX_CALLS) < MAX_CALLS or model._device
            if not may_adapt or is_limited or not is_on_host(setting) or has_weaves(examples):
                return driver.run()
            return _loop_or_record(driver, namespace)
    except ChangedOutcome:
        model._forget_outcomes()
        raise


def _loop_or_record(driver: Driver, namespace: Namespace) -> object:
    """Go by the model's experience of its last batches, and add to it."""
    flags = tuple(x.training for x in namespace.modules())
    experience = namespace.learned.of(Experience, key=flags)
    if current.journal:  # whose reader is also to see the steps that were not worth taking
        if experience.says_to_loop(driver.count):
            note(Looped("they share too little work in these steps"))
        return driver.run()
    trial = Trial(experience, driver.count)
    if trial.is_loop:
        result = driver.run_as_loop()
        trial.note_draws()
        return result
    result = driver.run()
    if driver.recorder and (advice := trial.note(driver.recorder)):
        warn_once(namespace.learned, range(driver.count), lambda: advice)
    return result


def _invoke(function: Callable[..., object], calls: Sequence[Invocation], index: int) -> object:
    return function(*calls[index].args, **calls[index].kwargs)


def run_alone(model: ModelBase, call: Invocation) -> object:
    """Run one example of a stream that must not overlap with others, and return its result."""
    setting = model._setting(model._namespace(), [call.args])
    run, new_executor = (
        partial(_invoke, model._function, [call]),
        partial(Executor, None, setting.device),
    )
    driver = Driver(model, run, lambda _: call, 1, setting, new_executor)
    driver.collect = model._separate
    return driver.run_as_loop()[0]


def run_weaves(model: ModelBase, examples: Examples, kwargs: Kwargs) -> Any:
    """Run some weaves of a stream, and return a result for each."""
    setting = model._setting(namespace := model._namespace(), examples)
    executor = Executor(None, setting.device, model._max_rows, model._fuser_for(namespace, setting))
    return _merge(model, examples, kwargs, namespace, setting, executor, model._separate)


def _merge(
    model: ModelBase,
    examples: list[tuple[Any, ...]],
    kwargs: dict[str, Any],
    namespace: Namespace,
    setting: Setting,
    executor: Executor,
    collect: Collect | None = None,
) -> Any:
    weaves = model._weaves(examples, kwargs, setting)
    with phase(PLANNING):
        merged = merge_weaves(weaves, namespace, setting)
    executor.examples = len(merged.results)
    results = Results(setting, model._forms, merged.first_values, maker=merged.maker)
    assemble = (collect or model._collect)(results, merged.results)
    for constants in merged.constants:
        executor.load(*constants)
    executor.extras = results.extras
    return assemble(executor.run(merged.signatures, merged.calls, results.outputs, last=True))


def prepare(model: ModelBase, items: list[Any], kwargs: dict[str, Any]) -> tuple[list[Weave], Any]:
    """For `collate`: weaves of the items, and a plan of them unless they look weights up."""
    namespace = model._namespace()
    setting = model._setting(namespace)
    if any(type(x) is Each for x in kwargs.values()):
        raise NotImplementedError("only keywords that all examples share are prepared ahead")
    if any(isinstance(item, Weave) for item in items):
        weaves = model._weaves([(item,) for item in items], kwargs, setting)
        if why_out_of_date(weaves, namespace):
            raise RuntimeError("the model has changed since these weaves were made")
    else:
        function = partial(model._function, **kwargs)
        with model._weaver(len(items)) as recorder:
            weaves = [weave_batch(recorder, function, items)]
    if any(weave._weights or weave._flags for weave in weaves):
        return weaves, None
    is_fused = bool(model._fuser) and is_on_host(setting) and not context.is_host_copy
    merged, layout = merge_weaves(weaves, namespace, setting), Layout(is_fused)
    if not all(x.is_cpu for _, rows, _ in merged.constants for x in as_list(rows)):
        return weaves, None
    results = Results(setting, dict(model._forms), merged.first_values, maker=merged.maker)
    assemble = model._collect(results, merged.results)
    for values, rows, device in merged.constants:
        layout.add_constants(type_of_column(rows, device), values)
    plan = make_plan(layout, merged.signatures, merged.calls, results.outputs, model._max_rows)
    circumstances = _circumstances(model, setting, is_fused)
    used = list(dict.fromkeys(step_type.signature for step_type in plan.step_types))
    plan = plan._replace(
        step_types=[x._replace(signature=used.index(x.signature)) for x in plan.step_types]
    )
    names = [merged.names[number] for number in used]
    return weaves, Planned(circumstances, names, merged.constants, results.extras, plan, assemble)


def run_schedule(model: ModelBase, schedule: Schedule) -> Any:
    namespace = model._namespace()
    if any(first_change(reads, namespace) is not None for reads in schedule._reads):
        schedule._fall_back()
    planned = schedule._plan()
    setting = model._setting(namespace)
    fuser = model._fuser_for(namespace, setting)
    if planned and planned.circumstances == _circumstances(model, setting, bool(fuser)):
        executor = Executor(len(schedule), setting.device, backend=fuser)
        try:
            with switched(scratch={}):
                result = planned.run(namespace, setting, executor, schedule._parcel)
            if result is not NotImplemented:
                return result
        except StaleOperation:
            schedule._fall_back()
    return run_batch(model, *batch_of([schedule], {}))


def _circumstances(model: ModelBase, setting: Setting, is_fused: bool) -> Hashable:
    """Return all that must be the same when a plan is made and when it runs."""
    return setting[1:], current_mode().autocast, is_fused, model._max_rows, model._stack

"""Run a batch of weaves. If any is out of date, the examples that they were made of run instead."""

from functools import partial
from typing import Any, NamedTuple

from treefold._ir.outcome import StaleOperation
from treefold._ir.values import Setting
from treefold._journal import PLANNING, phase
from treefold._model.base import ModelBase
from treefold._model.examples import Examples
from treefold._model.results import Collect, Results
from treefold._ops.namespace import Namespace
from treefold._record.advice import warn_once
from treefold._record.recorder import Job
from treefold._run.blame import name_example
from treefold._torch.calls import Kwargs
from treefold._torch.mode import current_mode
from treefold._weave.conversion import convert
from treefold._weave.weave import Invocation, Precision, Weave, merge_weaves, why_out_of_date
from treefold._weave.weaving import weave_one


class Unwoven(NamedTuple):
    """The examples that the caller must run in place of a batch of weaves."""

    calls: list[Invocation]


def run_weaves(
    model: ModelBase, job: Job, examples: Examples, kwargs: Kwargs, collect: Collect
) -> Any:
    """Return the batch's result, or `Unwoven` if a weave is out of date."""
    namespace, setting, executor, *_ = job
    given = {i: x[0] for i, x in enumerate(examples) if len(x) == 1 and isinstance(x[0], Weave)}
    if not kwargs and (stale := why_out_of_date(given, namespace)):
        return _unwoven(examples, given, namespace, *stale)
    try:
        weaves = as_weaves(model, examples, kwargs, setting)
        with phase(PLANNING):
            merged = merge_weaves(weaves, namespace, setting)
        results = Results(setting, model._forms, (), merged.maker, merged.first_values)
        assemble = collect(results, merged.results)
        for constants in merged.constants:
            executor.load(*constants)
        executor.examples, executor.extras = len(merged.results), results.extras
        return assemble(executor.run(merged.signatures, merged.calls, results.outputs, last=True))
    except StaleOperation as error:
        cause = str(error)
    return _unwoven(examples, given, namespace, min(given), cause)


def _unwoven(
    examples: Examples, weaves: dict[int, Weave], namespace: Namespace, culprit: int, cause: str
) -> Unwoven:
    """Put each weave's example in its place. If one is lost or has changed, blame the culprit."""
    origins = {index: x._origin for index, x in weaves.items()}
    if not all(x and x.is_unchanged() for x in origins.values()):
        error = ValueError(f"a weave is out of date: {cause}. Make the weaves again.")
        name_example(error, culprit, len(examples))
        raise error
    advice = f"the examples run in place of their weaves, which is slower: {cause}"
    warn_once(namespace.learned, examples, lambda: advice)
    calls = [x.call if (x := origins.get(i)) else Invocation(y, {}) for i, y in enumerate(examples)]
    return Unwoven(calls)


def as_weaves(
    model: ModelBase, examples: Examples, kwargs: Kwargs, setting: Setting
) -> list[Weave]:
    """Return a weave in this batch's dtypes for each example, whether or not it is one yet."""
    if kwargs or max(map(len, examples)) > 1:
        raise TypeError("a weave holds all its arguments already; give them to model.weave")
    precision = Precision(setting.dtype, current_mode().autocast)
    weaver, weaves = partial(model._weaver, len(examples)), []
    for index, (weave,) in enumerate(examples):
        if not isinstance(weave, Weave):
            weave = weave_one(weaver, model._namespace(), Invocation((weave,), {}), index)
            if weave._obstacle:
                raise ValueError(f"an example cannot run among weaves: {weave._obstacle}")
        elif weave._precision != precision:
            if precision not in weave._converted:
                with weaver() as recorder:
                    weave._converted[precision] = convert(recorder, weave, index)
            weave = weave._converted[precision]
        weaves.append(weave)
    return weaves

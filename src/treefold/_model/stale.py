"""Weaves that are out of date give way to the examples that they were made of."""

from treefold._model.examples import Examples
from treefold._ops.namespace import Namespace
from treefold._record.advice import warn_once
from treefold._run.blame import name_example
from treefold._weave.weave import Invocation, Weave, why_out_of_date


def out_of_date(examples: Examples, namespace: Namespace) -> dict[int, str]:
    """By its place among the weaves, why each that cannot run on this model now cannot."""
    return why_out_of_date(_weaves_among(examples).values(), namespace)


def unwoven(examples: Examples, causes: dict[int, str], namespace: Namespace) -> list[Invocation]:
    """The batch with each weave's example in its place. It raises if one has none."""
    weaves = _weaves_among(examples)
    origins = {index: x._origin for index, x in weaves.items()}
    place, cause = next(iter(causes.items()))
    if not all(x and x.is_unchanged() for x in origins.values()):
        error = ValueError(f"a weave is out of date: {cause}. Make the weaves again.")
        name_example(error, list(weaves)[place], len(examples))
        raise error
    advice = f"the examples run in place of their weaves, which is slower: {cause}"
    warn_once(namespace.learned, examples, lambda: advice)
    return [x.call if (x := origins.get(i)) else Invocation(y, {}) for i, y in enumerate(examples)]


def _weaves_among(examples: Examples) -> dict[int, Weave]:
    return {i: x[0] for i, x in enumerate(examples) if len(x) == 1 and isinstance(x[0], Weave)}

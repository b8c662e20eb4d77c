"""One run in several stages, for `Session.partial_run`. No operation runs twice."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from treefold.graph._core.tensor import Operation, Tensor
from treefold.graph._runtime.code import Code, fed_name
from treefold.graph._runtime.needed import Needed
from treefold.graph._runtime.plan import Plan
from treefold.graph._runtime.run import Run, Variable
from treefold.graph.errors import InvalidArgumentError

Targets = Sequence[Tensor | Operation]


class _Stage(Plan):
    """It takes and gives values by their names in the code."""

    def __init__(
        self, whole: Needed, done: frozenset[Operation], targets: Targets, fed: Sequence[Tensor]
    ) -> None:
        wanted = set(targets)
        while True:  # an operation makes all the results that any stage needs
            operations = Needed(list(wanted), whole.fed, whole).by_region[None]
            if not (more := whole.tensors & {x for op in operations for x in op.outputs} - wanted):
                break
            wanted |= more
        self.operations = [x for x in operations if x not in done]
        self._prepare(whole, (targets, fed, None))

    def _write(self, code: Code) -> str:
        targets, fed, _ = self._recipe
        with code.function() as main:
            for x in fed:
                code.accept(x)
            code.operations(self.operations)
            results = [code.argument(x if isinstance(x, Tensor) else None) for x in targets]
            code.line(f"return [{', '.join(results)}], {code.all_defined()}")
        self.parameters = main.call.partition("(")[2][:-1].split(", ")[1:]
        return main.call


class _LongRun(Run):
    def find(self, variable: Variable) -> torch.Tensor | None:
        """A copy, since the store changes between stages."""
        is_new, value = variable not in self._values, super().find(variable)
        if is_new and value is not None and not variable._borrowed:
            value = self._values[variable] = value.clone()
        return value


class PartialRun:
    """`plans` is the session's cache."""

    def __init__(
        self, run: Run, targets: Targets, fed: Sequence[Tensor], plans: dict[Any, Any]
    ) -> None:
        if (key := ("partial", tuple(targets), tuple(fed))) not in plans:
            plans[key] = Needed(targets, fed), {}
        self._whole, self._stages = plans[key]
        self._run, self._unfetched, self._unfed = _LongRun(run._store), set(targets), set(fed)
        self._done, self._values = frozenset[Operation](), dict[str, Any]()

    def __call__(self, targets: Targets, feeds: Mapping[Tensor, Any]) -> list[Any]:
        if odd := [*set(targets) - self._unfetched, *feeds.keys() - self._unfed]:
            raise InvalidArgumentError(
                f"{odd[0].name} was not named in partial_run_setup, or has been used already"
            )
        if (key := (self._done, tuple(targets), tuple(feeds))) not in self._stages:
            self._stages[key] = _Stage(self._whole, *key)
        stage, values = self._stages[key], self._values | {fed_name(x): feeds[x] for x in feeds}
        if not values.keys() >= set(stage.parameters):
            waiting = sorted(x.name for x in self._unfed - feeds.keys())
            raise InvalidArgumentError(f"these fetches need a feed for one of {waiting}")
        with torch.set_grad_enabled(stage.differentiates):
            results, made = stage(self._run, *map(values.get, stage.parameters))
        self._run.commit()
        self._values, self._done = values | made, self._done.union(stage.operations)
        self._unfetched -= set(targets)
        self._unfed -= feeds.keys()
        return list(results)

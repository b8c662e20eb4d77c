"""A compiled function from fed values to fetched ones."""

from collections.abc import Sequence
from traceback import walk_tb
from typing import Any

from treefold.graph._code import Code, fed_name
from treefold.graph._graph import Region
from treefold.graph._needed import Needed
from treefold.graph._run import Run
from treefold.graph._tensor import Operation, Tensor
from treefold.graph.errors import InvalidArgumentError, OpError


class Plan:
    def __init__(
        self,
        targets: Sequence[Tensor | Operation],
        fed: Sequence[Tensor],
        region: Region | None = None,
    ) -> None:
        """Within a region, all that the targets need from outside it must be fed."""
        needed, self._recipe = Needed(targets, fed), (targets, fed, region)
        self.differentiates = bool(needed.watched)
        code = Code(needed)
        with code.function(list(map(fed_name, fed))) as main:
            for x in fed:
                code.accept(x)
            code.region(region)
            results = [code.argument(x if isinstance(x, Tensor) else None) for x in targets]
            code.line(f"return [{', '.join(results)}]")
        source, self._operations = zip(*code.lines, strict=True)
        self._namespace = code.namespace
        exec(compile("\n".join(source), "<graph>", "exec"), self._namespace)
        self._main = self._namespace[main.call.partition("(")[0]]

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, self._recipe

    def __call__(self, run: Run, *fed: Any) -> list[Any]:
        """A torch tensor for each target, or None for an operation."""
        try:
            results: list[Any] = self._main(run, *fed)
            return results
        except Exception as error:
            frames = walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_globals is self._namespace]
            operation = self._operations[lines[-1] - 1] if lines else None
            if operation is None:
                raise
            where = f"  operation: {operation.name}, built at {operation._origin}"
            if operation._keeps_errors:
                error.add_note(where)
                raise
            kind = type(error) if isinstance(error, OpError) else InvalidArgumentError
            named = kind(f"{error}\n{where}")
            named.op = operation
            raise named.with_traceback(error.__traceback__) from None

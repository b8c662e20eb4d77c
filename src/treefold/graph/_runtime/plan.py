"""A compiled function from fed values to fetched ones."""

from collections.abc import Sequence
from traceback import walk_tb
from typing import Any

from treefold.graph._core.graph import Region
from treefold.graph._core.tensor import Operation, Tensor
from treefold.graph._runtime.code import Code, fed_name
from treefold.graph._runtime.devices import is_away, torch_device
from treefold.graph._runtime.needed import Needed
from treefold.graph._runtime.run import Run
from treefold.graph.errors import InvalidArgumentError, OpError

_Compiled = tuple[Any, Sequence[Operation | None]]
"""A function, and the operation of each line of its source."""


class Plan:
    def __init__(
        self,
        targets: Sequence[Tensor | Operation],
        fed: Sequence[Tensor],
        region: Region | None = None,
    ) -> None:
        """Within a region, all that the targets need from outside it must be fed."""
        self._prepare(Needed(targets, fed), (targets, fed, region))

    def _prepare(self, needed: Needed, recipe: tuple[Any, Any, Any]) -> None:
        self._recipe = recipe
        self.differentiates, self._needed = bool(needed.watched), needed
        names = {x.device for operations in needed.by_region.values() for x in operations}
        self._names_a_gpu = any((x := torch_device(name)) and x.type != "cpu" for name in names)
        self._variables = [x._variable for x in needed.tensors if x._variable is not None]
        self._compiled = {self._names_a_gpu: self._compile(self._names_a_gpu)}

    def _write(self, code: Code) -> str:
        """Returns how to call the main function."""
        targets, fed, region = self._recipe
        with code.function(list(map(fed_name, fed))) as main:
            for x in fed:
                code.accept(x)
            code.region(region)
            results = [code.argument(x if isinstance(x, Tensor) else None) for x in targets]
            code.line(f"return [{', '.join(results)}]")
        return main.call

    def _compile(self, has_devices: bool) -> _Compiled:
        call = self._write(code := Code(self._needed, has_devices))
        source, operations = zip(*code.lines, strict=True)
        exec(compile("\n".join(source), "<graph>", "exec"), code.namespace)
        return code.namespace[call.partition("(")[0]], operations

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, self._recipe

    def __call__(self, run: Run, *fed: Any) -> list[Any]:
        """A torch tensor for each target, or None for an operation."""
        given = [*fed, *[x._parameter for x in self._variables]]
        if (has_devices := self._names_a_gpu or any(map(is_away, given))) not in self._compiled:
            self._compiled[has_devices] = self._compile(has_devices)
        main, operations = self._compiled[has_devices]
        try:
            results: list[Any] = main(run, *fed)
            return results
        except Exception as error:
            frames = walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_globals is main.__globals__]
            operation = operations[lines[-1] - 1] if lines else None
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

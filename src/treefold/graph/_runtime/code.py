"""Write the operations that a run needs as Python source, a line for each.

That leaves no cost per operation but its own call, and a traceback's line tells which one failed.
Each branch and loop is a function, so they nest without limit. Only numbers go into the source:
all else is bound to a name.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from treefold.graph._core.dims import Dims, merge
from treefold.graph._core.dtypes import boolean
from treefold.graph._core.graph import Region
from treefold.graph._core.tensor import RUN, Operation, Plain, Tensor
from treefold.graph._runtime.devices import placed, torch_device
from treefold.graph._runtime.needed import Needed
from treefold.graph._runtime.run import stand_in

_SAVE_RESULTS = torch.tanh, torch.sigmoid, torch.exp, torch.sqrt, torch.relu, torch.softmax


@dataclass
class Function:
    lines: list[tuple[str, Operation | None]] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)
    last_use: dict[str, int] = field(default_factory=dict)
    indent: str = " "
    call: str = ""
    """How to call it, once it is written."""


class Code:
    def __init__(self, needed: Needed, has_devices: bool) -> None:
        self.needed, self._has_devices = needed, has_devices
        self.namespace: dict[str, Any] = {}
        self.lines: list[tuple[str, Operation | None]] = []
        self._function = Function()
        self._operation: Operation | None = None

    def bind(self, value: Any) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def held(self, x: Tensor) -> str:
        """An expression for a value in the form it is kept in: a number or a torch tensor."""
        if (constant := self._constant(x)) is not None:
            return self.bind(constant.item() if x._is_number else constant)
        return self._use(_name(x))

    def like(self, x: Tensor, other: Tensor) -> str:
        """An expression for a value in the form that the other is kept in."""
        return self.argument(Plain(x) if other._is_number else x)

    def argument(self, x: Any) -> str:
        if isinstance(x, Plain):
            if (constant := self._constant(x.tensor)) is not None:
                return self.bind(constant.tolist())
            return self.held(x.tensor) + ("" if x.tensor._is_number else ".tolist()")
        if not isinstance(x, Tensor):
            return "run" if x is RUN else self.bind(x)
        if (constant := self._constant(x)) is not None:
            return self.bind(constant)
        if x._is_number:
            return (
                f"{self.bind(partial(torch.scalar_tensor, dtype=x.dtype._torch))}({self.held(x)})"
            )
        return self.held(x)

    def call(self, function: Callable[..., Any], *arguments: Any) -> str:
        if self._has_devices and self._operation and not self._operation._places_itself:
            function = placed(function, torch_device(self._operation.device))
        return f"{self.bind(function)}({', '.join(map(self.argument, arguments))})"

    def line(self, text: str) -> None:
        self._function.lines.append((self._function.indent + text, self._operation))

    def set(self, tensors: Sequence[Tensor], expression: str, many: bool = True) -> None:
        """Give tensors values that are in the right form already."""
        names = [_name(x) if x in self.needed.tensors else "_" for x in tensors]
        self._function.defined.update(names)
        targets = f"[{', '.join(names)}]" if many else ", ".join(names) or "_"
        self.line(f"{targets} = {expression}")

    def assign(self, tensors: Sequence[Tensor], expression: str, many: bool = True) -> None:
        self.set(tensors, expression, many)
        for x in tensors:
            if x in self.needed.tensors:
                if x._is_number:
                    self._update(x, bool if x.dtype is boolean else int)
                if x in self.needed.fed:
                    replace = _overwrite if x.op._compute in _SAVE_RESULTS else _replace
                    self._update(x, replace, self._use(fed_name(x)))
                self.prepare(x)

    def prepare(self, x: Tensor) -> None:
        """Do to a new value what the run needs done before any use."""
        if x._asserted:
            self._update(x, _require_shape, self.bind(x._dims))
        if x in self.needed.watched:
            self._update(x, _watch_variable if x._variable is not None else _watch)

    def accept(self, x: Tensor) -> None:
        """Take a fed value, unless its operation is going to run for a gradient's sake."""
        if x not in self.needed.tensors:
            self._function.defined.add(_name(x))
            self.line(f"{_name(x)} = {self._use(fed_name(x))}")
            self.prepare(x)

    def region(self, region: Region | None) -> None:
        self.operations(self.needed.by_region[region])

    def operations(self, operations: Sequence[Operation]) -> None:
        outer = self._operation
        for operation in operations:
            self._operation = operation
            if not operation.outputs or self._constant(operation.outputs[0]) is None:
                operation._emit(self)
        self._operation = outer

    def all_defined(self) -> str:
        """An expression for a dict of all the values that the function has made, by name."""
        names = map(self._use, sorted(self._function.defined - {"_"}))
        return "{" + ", ".join(f"{name!r}: {name}" for name in names) + "}"

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._function.indent += " "
        yield
        self._function.indent = self._function.indent[:-1]

    @contextmanager
    def function(self, parameters: Sequence[str] | None = None) -> Iterator[Function]:
        """Write a function, whose last line returns. By default it takes what it uses."""
        outer, self._function = self._function, Function()
        yield (function := self._function)
        self._function, lines = outer, function.lines
        if parameters is None:
            parameters = [self._use(x) for x in function.last_use if x not in function.defined]
        if all(text[1] != " " for text, _ in lines):  # no loop, so a last use is the last
            for name, index in function.last_use.items():
                if index < len(lines) - 1:
                    lines[index] = f"{lines[index][0]}; del {name}", lines[index][1]
        function.call = f"f{len(self.lines)}({', '.join(['run', *parameters])})"
        self.lines += [(f"def {function.call}:", None), *lines]

    def _update(self, x: Tensor, function: Callable[..., Any], *more: str) -> None:
        name = _name(x)
        self.line(f"{name} = {self.bind(function)}({', '.join([name, *more])})")

    def _use(self, name: str) -> str:
        self._function.last_use[name] = len(self._function.lines)
        return name

    def _constant(self, x: Tensor) -> torch.Tensor | None:
        return None if x in self.needed.fed or x in self.needed.watched else x._constant


def _name(x: Tensor) -> str:
    return f"v{x.op._order}_{x._index}"


def fed_name(x: Tensor) -> str:
    return f"fed_{_name(x)}"


def _require_shape(value: Any, dims: Dims) -> Any:
    merge(getattr(value, "shape", ()), dims)
    return value


def _watch(value: torch.Tensor) -> torch.Tensor:
    """A tensor of its own in autograd's graph, since operations may pass theirs on unchanged."""
    return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()


def _watch_variable(value: torch.Tensor) -> torch.Tensor:
    """A module's parameter stays itself, since the module uses it directly."""
    return value if value.requires_grad else _watch(value)


def _replace(computed: torch.Tensor, fed: torch.Tensor) -> torch.Tensor:
    merge(computed.shape, fed.shape)
    return stand_in(fed.to(computed.device), computed)


def _overwrite(computed: torch.Tensor, fed: torch.Tensor) -> torch.Tensor:
    """A derivative that is made from the result must be made from the fed one."""
    merge(computed.shape, fed.shape)
    computed.data.copy_(fed)
    return computed

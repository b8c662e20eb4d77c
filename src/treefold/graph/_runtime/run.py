"""Where variables keep their values, and what one run sees of them.

Within a run no tensor is changed. Its writes reach the store together when it has succeeded, so
a loss is the one before the step, and a run that fails changes nothing.
"""

import weakref
from collections.abc import Hashable
from typing import Any, Protocol

import torch

from treefold.graph._core.dtypes import DType
from treefold.graph.errors import FailedPreconditionError


class Variable(Protocol):
    """What a store needs of a `tf.Variable`."""

    dtype: DType
    op: Any
    _borrowed: bool
    _parameter: torch.Tensor | None

    def _storage(self) -> torch.Tensor: ...


class Store:
    """The state of one session.

    A variable's `nn.Parameter` is its value in the last session that initialised it, so a model has
    one set of weights, whether a session or a torch optimiser trains it.
    """

    def __init__(self) -> None:
        self.values: dict[Variable, torch.Tensor] = {}
        self.generators: dict[Hashable, torch.Generator] = {}

    def get(self, variable: Variable) -> torch.Tensor | None:
        if variable._borrowed:
            return variable._parameter
        value = self.values.get(variable)
        return None if value is None else value.detach().to(variable.dtype._torch)

    @torch.no_grad()
    def put(self, variable: Variable, value: torch.Tensor, initial: bool = False) -> None:
        if initial or variable not in self.values:
            self.adopt(variable)
        self.values[variable].copy_(value)

    @torch.no_grad()
    def put_rows(self, variable: Variable, rows: torch.Tensor, values: torch.Tensor) -> None:
        stored: Any = self.values.get(variable, variable._parameter)
        stored[rows.to(stored.device)] = values.to(stored)

    def adopt(self, variable: Variable) -> None:
        """Take over the variable's parameter. The session that had it keeps a copy."""
        parameter, before = variable._storage(), owners.get(variable, lambda: None)()
        if before is not None and before is not self and not variable._borrowed:
            before.values[variable] = parameter.detach().clone()
        self.values[variable], owners[variable] = parameter, weakref.ref(self)


owners: weakref.WeakKeyDictionary[Variable, weakref.ref[Store]] = weakref.WeakKeyDictionary()


class Run:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._values: dict[Variable, torch.Tensor] = {}
        self._written: dict[Variable, tuple[torch.Tensor, torch.Tensor] | None] = {}
        """For a change to some rows only, those and their values."""
        self._initialised: set[Variable] = set()
        self.lookups: list[tuple[Any, torch.Tensor, torch.Tensor]] = []
        """The operation, indices and result of each lookup that a sparse gradient is about."""

    def find(self, variable: Variable) -> torch.Tensor | None:
        value = self._values.get(variable)
        if value is None and (value := self._store.get(variable)) is not None:
            if patch := self._written.get(variable):
                value, self._written[variable] = value.detach().index_copy(0, *patch), None
            self._values[variable] = value
        return value

    def read(self, variable: Variable) -> torch.Tensor:
        value = self.find(variable)
        if value is None:
            raise FailedPreconditionError(
                f"variable {variable.op.name!r} is not initialised in this session. "
                "Run tf.global_variables_initializer(), built after all variables and optimizers."
            )
        return value

    def read_again(self, variable: Variable, first: torch.Tensor) -> torch.Tensor:
        """The current value, with its gradient going to the run's first read."""
        return stand_in(self.read(variable), first) if variable in self._written else first

    def write(self, variable: Variable, value: torch.Tensor) -> torch.Tensor:
        """The value must share no memory with a variable."""
        value = self._values[variable] = value.detach()
        self._written[variable] = None
        return value

    def initialise(self, variable: Variable, value: torch.Tensor) -> None:
        if not variable._borrowed:
            self.write(variable, value.clone())
            self._initialised.add(variable)

    def write_rows(self, variable: Variable, rows: torch.Tensor, values: torch.Tensor) -> None:
        """Change distinct rows, without copying the others unless the run reads them again."""
        if variable in self._written:
            self.write(variable, self.read(variable).index_copy(0, rows, values))
        else:
            self._values.pop(variable, None)
            self._written[variable] = rows, values

    def generator(self, seed: "Seed") -> torch.Generator | None:
        """None for an operation without a seed, which draws from torch's own generator."""
        generators = self._store.generators
        if seed.number is not None and seed not in generators:
            generators[seed] = torch.Generator().manual_seed(seed.number)
        return generators.get(seed)

    def commit(self) -> None:
        for variable, patch in self._written.items():
            if patch:
                self._store.put_rows(variable, *patch)
            else:
                self._store.put(variable, self._values[variable], variable in self._initialised)
        self._written.clear()


class Seed:
    """That of one random operation."""

    def __init__(self, number: int | None) -> None:
        self.number = number


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


def stand_in(value: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """A tensor with one's numbers, whose gradient goes to the other."""
    result: torch.Tensor = _StandIn.apply(value, original)  # type: ignore[no-untyped-call]
    return result

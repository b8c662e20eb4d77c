"""Turn two operator logs, with different numbers of rows, into statements for one row.

Whatever grows from one log to the other runs over rows. Each size and stride is linear in their
number, so two logs also tell what it is for a single row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from treefold._compile.errors import BY_COUNT, MIXES_ROWS, Unfusable
from treefold._compile.operator_log import Location, LoggedCall, OperatorLog
from treefold._compile.rules import RULES, copy
from treefold._compile.statements import Buffer, Eager, Role, Statement, View, read_by, tangents_of
from treefold._torch.calls import Operator

_DRAWS = {"bernoulli_", "uniform_", "normal_", "exponential_"}
_DRAWS_NEW = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_"}
_DRAWS_NEW |= {"randn_like": "normal_"}
_SIZED = ("zeros", "ones", "empty", "full", "new_", "arange", "rand", "repeat_interleave")


def is_known(op: Operator) -> bool:
    """Tell whether an operator can be lowered without a decomposition."""
    name = op.overloadpacket.__name__
    own = "embedding_dense_backward", "repeat_interleave"
    return op.namespace == "aten" and (name in RULES or name in (*_DRAWS, *_DRAWS_NEW, *own))


class Draw(NamedTuple):
    """Random numbers that torch draws ahead of the steps, by an in-place method of tensors."""

    buffer: Buffer
    method: str
    numbers: Sequence[object]
    sample: torch.Tensor


class _Memory(NamedTuple):
    buffer: Buffer
    step: int
    """How far one row is from the next in the real tensor."""


class Lowering:
    """An operation's statements. `counts` has each log's rows by level, `levels` is by list."""

    def __init__(
        self, logs: Sequence[OperatorLog], counts: Sequence[Sequence[int]], levels: Sequence[int]
    ) -> None:
        self.statements: list[Statement] = []
        self.drawn: list[Draw] = []
        self._logs, self._counts = logs, list(zip(*counts, strict=True))
        self._memories: dict[int, _Memory] = {}
        self._counters: dict[int, View] = {}
        first, second = logs
        if [x.op for x in first.calls] != [x.op for x in second.calls]:
            raise Unfusable(BY_COUNT)
        self.constants: dict[Buffer, torch.Tensor] = {}
        self.weights = [self._shared(x) for x in first.weights]
        self._offsets = dict(zip(levels, first.batch.offsets, strict=True))
        for place, level in zip(first.offsets, levels, strict=True):
            self._memories[place.memory] = _Memory(Buffer(torch.int64, 1, 0, "offsets", level), 1)
        self._given("argument", first.arguments, second.arguments)
        self._add_calls(False)
        self.results: list[View] = self._views(first.results, second.results)
        self._given("tangent", first.tangents, second.tangents)
        self._add_calls(True)
        self.gradients: list[View | None] = self._views(first.gradients, second.gradients)

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)
        for view in statement.results if isinstance(statement, Eager) else [statement.out]:
            view.buffer.writers.append(statement)
            view.buffer.tangents |= tangents_of(read_by(statement))

    def counting(self, level: int) -> View:
        return self._counters.setdefault(level, Buffer(torch.int64, 1, level, "count").whole())

    def _shared(self, place: Location) -> Buffer:
        self._memories[place.memory] = _Memory(buffer := Buffer(place.dtype, 0, None), 0)
        return buffer

    def _given(self, role: Role, *places: Sequence[Location]) -> None:
        for slot, pair in enumerate(zip(*places, strict=True)):
            buffer = self._new(*pair).buffer
            buffer.role, buffer.slot, buffer.tangents = role, slot, (role == "tangent") << slot

    def _rows(self, a: Location, b: Location) -> tuple[int | None, int | None]:
        """Return the dimension that runs over rows, and their level."""
        if len(a.shape) != len(b.shape):
            raise Unfusable(BY_COUNT)
        axes = [d for d, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)) if m != n]
        if not axes:
            return None, None
        sizes = a.shape[axes[0]], b.shape[axes[0]]
        for level, (m, n) in enumerate(self._counts):
            if not axes[1:] and not sizes[0] % m and sizes[0] * n == sizes[1] * m:
                return axes[0], level
        raise Unfusable(MIXES_ROWS)

    def _new(self, a: Location, b: Location) -> View:
        """Make a buffer for the memory of a new tensor, and return the tensor's view."""
        axis, level = self._rows(a, b)
        if axis is None or level is None:
            self._shared(a)
        else:
            count = self._counts[level][0]
            buffer = Buffer(a.dtype, torch.Size(a.shape).numel() // count, level)
            self._memories[a.memory] = _Memory(buffer, a.shape[axis] // count * a.strides[axis])
        return self._view(a, b)

    def _view(self, a: Location, b: Location) -> View:
        if a.memory not in self._memories:  # the operation has made it from Python's numbers
            self.constants[self._shared(a)] = self._logs[0].tensors[a.memory].detach()
        (buffer, step), (axis, level) = self._memories[a.memory], self._rows(a, b)
        if a.dtype != buffer.dtype:
            raise Unfusable("it views a tensor as another dtype")
        start = int(self._logs[0].tensors[a.memory].storage_offset())
        if axis is None or level is None:
            if buffer.level is not None or a[2:] != b[2:]:
                raise Unfusable(MIXES_ROWS)
            return View(buffer, a.shape, a.strides, a.offset - start, None)
        m, n = self._counts[level]
        shape = (*a.shape[:axis], a.shape[axis] // m, *a.shape[axis + 1 :])
        if buffer.level is None:
            if a.strides[axis] or a[3:] != b[3:]:
                raise Unfusable(MIXES_ROWS)
            return View(buffer, shape, a.strides, a.offset - start, axis, level)
        pairs = zip((a.offset, *a.strides), (b.offset, *b.strides), strict=True)
        fixed = [(x * n - y * m) // (n - m) for x, y in pairs]
        parts = zip((a.offset, *a.strides), fixed, strict=True)
        offset, *strides = [c + (x - c) // m for x, c in parts]
        reach = fixed[0] + sum(c * (size - 1) for c, size in zip(fixed[1:], shape, strict=True))
        is_own = reach < step + (buffer.role == "offsets") and min(fixed) >= 0
        is_in_step = level == buffer.level and shape[axis] * a.strides[axis] == step
        if buffer.size and not (is_in_step and is_own):
            raise Unfusable(MIXES_ROWS)
        return View(buffer, shape, tuple(strides), offset, axis)

    def _views(self, a: Any, b: Any, may_grow: bool = False) -> Any:
        """Replace each tensor among arguments by a view. A number must be the same in both logs."""
        if type(a) is Location:
            return self._view(a, b)
        if isinstance(a, dict):
            return {key: self._views(x, b[key], may_grow) for key, x in a.items()}
        if isinstance(a, list | tuple) and len(a) == len(b):
            return [self._views(x, y, may_grow) for x, y in zip(a, b, strict=True)]
        if a != b and a == a and not may_grow:
            raise Unfusable(BY_COUNT)
        return a

    def _add_calls(self, backward: bool) -> None:
        for a, b in zip(*[log.calls for log in self._logs], strict=True):
            if a.is_backward == backward:
                self._add_call(a, b)

    def _add_call(self, a: LoggedCall, b: LoggedCall) -> None:
        name = a.op.overloadpacket.__name__
        pairs = list(zip(a.results, b.results, strict=True))
        is_shared = all(self._rows(*pair)[1] is None for pair in pairs)
        may_grow = name.startswith(_SIZED) and not is_shared
        args, kwargs = self._views(a[1:3], b[1:3], may_grow)
        if name.startswith("new_") and is_shared:  # which takes only a dtype from its rows
            args[0] = torch.empty(0, dtype=args[0].dtype)
        if "full" in name:
            self._views(a.args[-1], b.args[-1])
        if a.op._schema.is_mutable:
            results = [self._rewritten(a.results[0], b.results[0], args[0])]
        else:
            results = [self._new(*pair) for pair in pairs]
        if torch.Tag.nondeterministic_seeded in a.op.tags:
            self._draw(name, results[0], args)
        elif is_shared:
            self._add_eager(a, args, kwargs, results)
        elif name == "repeat_interleave" and self._is_owners(results[0], a.results[0]):
            results[0].buffer.role = "owners"
        elif a.op.namespace == "aten" and name in RULES:
            RULES[name](self, results[0], *args, **kwargs)
        else:
            raise Unfusable(f"it calls {name}, or its derivative does")

    def _rewritten(self, a: Location, b: Location, old: View) -> View:
        """Give a write a new buffer, so that each buffer is complete before anything reads it."""
        buffer, step = self._memories[a.memory]
        if buffer.role != "own" or buffer in self.weights or buffer in self.constants:
            raise Unfusable("it writes to a weight or an argument")
        new = Buffer(buffer.dtype, buffer.size, buffer.level)
        self._memories[a.memory] = _Memory(new, step)
        if buffer.level is None:  # an eager write starts from a copy
            return old._replace(buffer=new)
        if old.buffer.size != torch.Size(old.shape).numel():
            copy(self, new.whole(), buffer.whole())
        return self._view(a, b)

    def _draw(self, name: str, out: View, args: list[object]) -> None:
        numbers = args[1:] if name in _DRAWS else []
        is_usual = name in (*_DRAWS, *_DRAWS_NEW) and View not in map(type, numbers)
        if not is_usual or not out.is_dense or out.axis != 0:
            raise Unfusable(f"it calls {name} other than for a number at each place of its rows")
        sample = self._logs[0].drawn[len(self.drawn)]
        self.drawn.append(Draw(out.buffer, _DRAWS_NEW.get(name, name), numbers, sample))

    def _add_eager(self, call: LoggedCall, args: Any, kwargs: Any, results: list[View]) -> None:
        inputs: list[View] = []
        tree_map_only(View, inputs.append, (args, kwargs), is_leaf=lambda x: type(x) is View)
        has_rows = any(x.rows is not None for x in inputs)
        if has_rows and not (call.is_backward and any(x.buffer.tangents for x in inputs)):
            raise Unfusable(MIXES_ROWS)
        self.add(Eager(call.op, tuple(args), kwargs, results, inputs))

    def _is_owners(self, view: View, place: Location) -> bool:
        """Tell whether a tensor has each member's call. The sample's lengths rule out chance."""
        if (offsets := self._offsets.get(view.rows or 0)) is None:
            return False
        found = self._logs[0].tensors[place.memory]
        return torch.equal(found, torch.repeat_interleave(offsets.diff()))

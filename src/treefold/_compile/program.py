"""A compiled operation, and the parts of it that torch runs before and after its steps."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treefold._compile import build
from treefold._compile.errors import Unfusable
from treefold._compile.lowering import Lowering, is_known
from treefold._compile.operator_log import BatchFunction, OperatorLog, Swap
from treefold._compile.source import CppSource
from treefold._compile.stages import Stages
from treefold._compile.statements import Buffer, Eager, Product, Statement, Values, View, read_by
from treefold._device.transfers import HOST
from treefold._ir.signature import Batch, Signature
from treefold._ragged.arrays import bounds, ints
from treefold._run.products import weight_gradient
from treefold._state.dry_run import dry_run
from treefold._torch.calls import tensors_among
from treefold._torch.compare import gradients_of, uneven

MAX_LEVELS, _MAX_SLOTS = 8, 60
# For each log, the rows of each level. No two levels grow by the same factor.
_COUNTS = (3, 7, 11, 17, 23, 31, 41, 47), (5, 13, 19, 29, 37, 43, 53, 59)
_IN_CACHE = 2**18  # numbers in the weights, beyond which a tile takes more rows to repay reading
aten = torch.ops.aten


class Program:
    """An operation's C++. `levels` has each list's level, which lists with equal offsets share."""

    def __init__(
        self,
        function: BatchFunction,
        signature: Signature,
        sample: Batch,
        weights: Sequence[Tensor],
        levels: Sequence[int],
    ) -> None:
        self.arguments, self.results = signature.arguments, signature.results
        self.levels = max(levels, default=0) + 1
        if self.levels > MAX_LEVELS or max(len(self.arguments), len(self.results)) > _MAX_SLOTS:
            raise Unfusable("it has too many arguments or results")
        self.level_lists = [0, *map(list(levels).index, range(1, self.levels))]
        counts = [x[: self.levels] for x in _COUNTS]
        batches = [self._batch(sample, own, levels) for own in counts]
        with dry_run(HOST):  # so that the first log draws the same
            self.gradients = _gradients(function, batches[0], weights)
            """What torch gives the sample's weights and arguments, for `uneven` cotangents."""
        logs = [OperatorLog(function, batch, weights, is_known) for batch in batches]
        self.stages = stages = Stages(Lowering(logs, counts, levels))
        self.sample = logs[0].batch, logs[0].outcome
        pairs = zip(stages.weight_gradients, logs[0].sparse, strict=True)
        self._sparse = _behind([x for x, is_sparse in pairs if x and is_sparse])
        self.source = source = CppSource(stages, self.levels)
        self.list_levels, self.is_checked = levels, False
        self.header: list[int] = []
        """The fields of the runtime's `Operation` that never change, once its library is loaded."""
        shared = [x for x in source.in_backward if type(x) is Buffer and x.level is None]
        shared += [x.weight.buffer for x in source.in_backward if type(x) is Product]
        read_after = [y for x in stages.after for y in read_by(x)]
        shared += [x for x in read_after if x.level is None and not x.tangents]
        self.in_backward = list(dict.fromkeys(shared))
        """The weights, and what follows from them, that backward reads."""

    def _batch(self, sample: Batch, counts: Sequence[int], levels: Sequence[int]) -> Batch:
        """Repeat the sample to so many rows of each level. Each row's floats differ a little."""
        tensors = []
        for (type, list_index), x in zip(self.arguments, sample.tensors, strict=True):
            count = counts[0 if list_index < 0 else levels[list_index]]
            rows = x if len(x) else torch.full((1, *type.shape), 0.5).to(type.dtype)
            rows = rows[torch.arange(count) % len(rows)]
            if rows.is_floating_point():
                rows = rows * (1 - uneven(rows).abs() / 16)
            tensors.append(rows)
        lengths = [[counts[x] - counts[0] + 1, 0, *[1] * (counts[0] - 3), 2] for x in levels]
        return Batch(counts[0], tensors, [torch.from_numpy(bounds(x)) for x in lengths])

    def load(self, library: ctypes.CDLL) -> None:
        stages, levels = self.stages, self.list_levels
        functions = [library.forward, library.backward, library.scatter]
        products = [x for x in stages.forward if type(x) is Product]
        numbers = sum(x.weight.shape[0] * x.weight.shape[1] for x in products)
        work = numbers + 8 * sum(x.out.buffer.size for x in stages.forward)
        is_ids = all(x.type.dtype is torch.int64 and x.type.numel == 1 for x in self.arguments)
        self._arrays = [
            ints(stages.reaches),
            ints([0 if x.list_index < 0 else levels[x.list_index] for x in self.results]),
            ints([x.type.numel * x.type.dtype.itemsize for x in self.results]),
            ints([x.type.dtype is torch.float64 for x in self.results]),
            ints(self.level_lists),
            ints(self.source.scratch),
        ]
        self.header = [
            *[ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions],
            *(len(self.arguments), len(self.results), self.levels),
            *(128 if numbers > _IN_CACHE else 48, work),
            *(is_ids and stages.is_pure and not levels, stages.teaches),
            *[x.ctypes.data for x in self._arrays],
        ]

    def shared(self, weights: Sequence[Tensor]) -> Values:
        """Compute every buffer that follows from the weights alone. Gradients must be off."""
        values: Values = dict(zip(self.stages.weights, weights, strict=True))
        values.update(self.stages.constants.items())
        for statement in self.stages.before:
            self._run(statement, values, ())
        return values

    def pack(self, product: Product, values: Values) -> Tensor:
        """Return a product's weight in the layout that the runtime multiplies by."""
        view = product.weight
        return build.packed(values[view.buffer], view.offset, *view.shape, *view.strides)

    def weight_gradients(self, values: Values, rows: list[int], live: int) -> list[Tensor | None]:
        """Compute the weights' gradients from the `rows` of each level that backward emitted."""
        values, stages = dict(values), self.stages
        for statement in stages.after:
            if statement.results[0].buffer.tangents & live:
                self._run(statement, values, rows)
        gradients = [x if x and x.buffer.tangents & live else None for x in stages.weight_gradients]
        return [_tensor(x, values, rows) for x in gradients]

    def _run(self, statement: Eager, values: Values, rows: Sequence[int]) -> None:
        op: Any = statement.op
        if op._schema.is_mutable:
            old, new = statement.args[0], statement.results[0]
            values[new.buffer] = values[old.buffer].clone()
            op(*[_tensor(x, values, rows) for x in (new, *statement.args[1:])], **statement.kwargs)
            return
        args = [_tensor(x, values, rows) for x in statement.args]
        if op is aten.mm.default:
            result = weight_gradient(args[1], args[0].t()).contiguous()
        elif op is aten.embedding_dense_backward.default and statement in self._sparse:
            result = aten.embedding_backward(args[0].clone(), args[1].clone(), *args[2:], True)
        elif op is aten.add.Tensor and args[0].is_sparse:  # torch adds only the other way round
            result = args[1] + args[0]
        else:
            result = op(*args, **{k: _tensor(x, values, rows) for k, x in statement.kwargs.items()})
        results = list(result) if isinstance(result, tuple | list) else [result]
        for view, x in zip(statement.results, tensors_among(results), strict=True):
            if not x.is_sparse and x.stride() != view.strides and x.numel():
                x = x.new_empty_strided(view.shape, view.strides).copy_(x)
            values[view.buffer] = x


def _gradients(function: BatchFunction, batch: Batch, weights: Sequence[Tensor]) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    own = [x.detach().requires_grad_(x.requires_grad) for x in weights]
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in batch.tensors]
    with Swap(dict(zip(map(id, weights), own, strict=True))):
        results = function(batch._replace(tensors=tensors))
    return gradients_of(results, [*own, *tensors], uneven)


def _tensor(x: object, values: Values, rows: Sequence[int]) -> Any:
    """Return an operator's argument with a real tensor, of so many rows, for each view."""
    if type(x) is list:
        return [_tensor(item, values, rows) for item in x]
    if type(x) is not View:
        return x
    if (base := values.get(x.buffer)) is None:  # only dead results lead to it
        return torch.zeros(x.shape, dtype=x.dtype)
    if base.is_sparse:
        return base
    shape, strides = list(x.shape), list(x.strides)
    if x.axis is not None and x.rows is not None:
        strides[x.axis] = x.buffer.size // shape[x.axis]
        shape[x.axis] *= rows[x.rows]
    return base.as_strided(shape, strides, base.storage_offset() + x.offset)


def _behind(views: list[View]) -> set[Statement]:
    """Return the statements that lead to these views through buffers without rows."""
    statements = [y for x in views for y in x.buffer.writers]
    for x in statements:
        statements += [z for y in read_by(x) if y.level is None for z in y.writers]
    return set(statements)

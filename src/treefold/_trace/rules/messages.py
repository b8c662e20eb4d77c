"""Run a graph layer's gather, scaling and sum over edges as one sparse product.

Written out, they make two tensors with a row for each edge, and backward makes two more. The
product goes from the nodes' rows straight to the nodes' rows.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._ragged.arrays import bounds
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.calls import Func
from treefold._torch.internals import Function, is_batched_by_vmap
from treefold._trace.graph import Graph
from treefold._trace.nodes import OWN, Node, Ref, Unsupported, per_call, places_in
from treefold._trace.rules.address import rows_for
from treefold._trace.rules.indexing import Reading, Writing
from treefold._trace.rules.table import Operand, Single
from treefold._tuning import counts, thresholds


def fuse_messages(nodes: list[Node], outputs: Sequence[int], graph: Graph) -> None:
    """Make `base.index_add(0, targets, x[sources] * scales)` one node, if its parts go unread."""
    makers = {node.results[0]: node for node in nodes if len(node.results) == 1}
    uses = Counter([*outputs, *(place for node in nodes for place in places_in(node.args))])
    shapes = list(graph.shapes)

    def only_for(reader: Node, x: object) -> Node | None:
        """Return the node that makes a value, if nothing else reads that."""
        node = makers.get(x.place) if type(x) is Ref and uses[x.place] == 1 else None
        return node if node and node.grad == reader.grad and not node.autocast else None

    def shape(node: Node | None) -> tuple[object, ...]:
        return shapes[node.shapes] if node and isinstance(node.shapes, int) else ()

    for last in nodes:
        writing = last.run
        if not (type(writing) is Writing and writing.places.dims == [-2] and writing.adds):
            continue
        if last.depends != OWN or len(shape(last)) != 2:
            continue
        ways: list[tuple[Node | None, Ref | None]] = [(made := only_for(last, last.args[2]), None)]
        if made and made.name == "mul" and {*map(type, made.args)} == {Ref}:
            ways = [
                (gather, scales)
                for rows, scales in (made.args, made.args[::-1])
                if shape(gather := only_for(last, rows))[1:] == shape(made)[1:]
                and (column := shape(makers.get(scales.place)))[1:] == (1,)
                and column[0] != 1
            ]
        for gather, scales in ways:
            reading = gather.run if gather and len(shape(gather)) == 2 else None
            if gather and type(reading) is Reading and reading.places.dims == [-2]:
                fused = _Fused(gather.op, reading, last.op, writing)
                last.args = (*last.args[:2], scales, *gather.args)
                last.op, last.run = fused.one, fused.run
                last.may_raise, gather.may_raise = True, False
                break


class _Fused(NamedTuple):
    """The functions of a gather and of a sum, for one call and for all."""

    gather_one: Func
    reading: Reading
    add_one: Func
    writing: Writing

    def one(self, base: Tensor, targets: object, scales: Tensor | None, *gathered: object) -> Any:
        messages = self.gather_one(*gathered)
        return self.add_one(base, targets, messages if scales is None else messages * scales)

    def run(
        self,
        op: Single,
        out: Shapes,
        base: Operand,
        targets: list[Operand],
        scales: Operand | None,
        x: Operand,
        *index: Any,
    ) -> Jagged:
        given = index[-1] if type(index[-1]) is list else index[-1:]
        sources = per_call(next(y for y in given if y is not None), out.count)
        width = (x.shape if isinstance(x, Tensor) else x.shapes.sizes)[-1]
        at = out.with_sizes([*(sources.shapes.sizes or [1]), width])
        column = None if scales is None else per_call(scales, out.count)
        if column and column.shapes.sizes[0] != at.sizes[0]:
            raise Unsupported("has one scale for all its rows, or one row for all its scales")
        source = self.reading.address(at, x, *index)
        target = self.writing.address(at, base, targets)
        table, start = source.table(), target.table()
        is_usual = table.dim() == start.dim() == 2 and table.is_cpu and -1 not in at.varying
        is_usual &= table.dtype in (torch.float32, torch.float64) and start.dtype == table.dtype
        if not (is_usual and len(source.lines) * table.shape[1] >= thresholds.message_numbers) or (
            column and column.dtype != table.dtype
        ):
            rows = source.read().rows
            return target.write(self.writing.write, rows * rows_for(column, at) if column else rows)
        counts.sparse_products += 1
        key = _Edges, id(target.lines), id(source.lines)
        make = partial(_Edges, source.lines, target.lines, len(table), len(start))
        edges = sources.memo[key] = sources.memo.get(key) or make()
        sums = _Sums.apply(table, column and column.flat(), edges)
        return target.from_table(start + sums)


class _Edges:
    """Edges from the rows of one table to those of another."""

    def __init__(self, sources: Tensor, targets: Tensor, rows: int, sums: int) -> None:
        self.sources, self.targets, self.rows, self.sums = sources, targets, rows, sums

    @cached_property
    def by_target(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order that sorts them by target, their sources in it, and each target's start."""
        targets = self.targets.numpy()
        keys = targets.astype(np.uint16) if self.sums <= 2**16 else targets  # for a radix sort
        order = np.argsort(keys, kind="stable")
        starts = bounds(np.bincount(targets, minlength=self.sums))[:-1]
        first, second, third = map(torch.from_numpy, (order, self.sources.numpy()[order], starts))
        return first, second, third

    @cached_property
    def reversed(self) -> "_Edges":
        return _Edges(self.targets, self.sources, self.sums, self.rows)


class _Sums(Function):
    """Sums each target's scaled sources. Its derivative does the same along the reversed edges."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, scales: Tensor | None, edges: _Edges) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(table if ctx.needs_input_grad[1] else None, scales)
        ctx.edges, (order, sources, starts) = edges, edges.by_target
        weights = None if scales is None else scales.detach().index_select(0, order)
        rows = table.detach().contiguous()
        return F.embedding_bag(sources, rows, starts, mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        (table, scales), edges, by_table, by_scales = ctx.saved_tensors, ctx.edges, None, None
        if gradient is not None and ctx.needs_input_grad[0] and is_batched_by_vmap(gradient):
            rows = gradient.index_select(0, edges.targets)
            rows = rows if scales is None else rows * scales[:, None]
            by_table = rows.new_zeros(edges.rows, rows.shape[1]).index_add(0, edges.sources, rows)
        elif gradient is not None and ctx.needs_input_grad[0]:
            by_table = _Sums.apply(gradient, scales, edges.reversed)
        if gradient is not None and ctx.needs_input_grad[1]:
            rows = gradient.index_select(0, edges.targets)
            by_scales = (rows * table.index_select(0, edges.sources)).sum(1)
        return by_table, by_scales, None

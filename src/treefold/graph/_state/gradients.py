"""Gradients as graph tensors. The graph decides which exist, and autograd computes them."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from treefold.graph._core.build import builds
from treefold.graph._core.convert import convert, operand
from treefold.graph._core.dims import Dims, merge, product, replace
from treefold.graph._core.dtypes import OPAQUE, DType, int32, int64
from treefold.graph._core.graph import enclosing
from treefold.graph._core.tensor import RUN, Operation, Tensor, require_visible
from treefold.graph._ops.arrays import shape
from treefold.graph._ops.indexing import Lookup
from treefold.graph._ops.slices import IndexedSlices
from treefold.graph._runtime.needed import Derivative, Needed
from treefold.graph._runtime.run import Run
from treefold.graph._state.variables import Read, Variable

if TYPE_CHECKING:
    from treefold.graph._runtime.code import Code


class _Paths:
    """The differentiable paths that lead to some tensors, the ys."""

    def __init__(self, ys: Sequence[Tensor]) -> None:
        self._ys = ys
        self.reaches: dict[Tensor, int] = defaultdict(int)
        """For each tensor, a bit for each y that depends on it."""
        self._readers: dict[Tensor, dict[Tensor, None]] = defaultdict(dict)
        queue: list[tuple[int, int, Tensor]] = []

        def spread(x: Tensor, bits: int) -> None:
            if (x.dtype.is_floating or x.dtype is OPAQUE) and bits & ~self.reaches[x]:
                self.reaches[x] |= bits
                heapq.heappush(queue, (-x.op._order, x._index, x))

        for bit, y in enumerate(ys):
            spread(y, 1 << bit)
        while queue:  # latest first, so that only loops bring a tensor back
            tensor = heapq.heappop(queue)[-1]
            for source in tensor.op._sources(tensor):
                self._readers[source][tensor] = None
                spread(source, self.reaches[tensor])

    def after(self, xs: Iterable[Tensor]) -> set[Tensor]:
        found: set[Tensor] = set()
        stack = list(xs)
        while stack:
            new = self._readers[stack.pop()].keys() - found
            found |= new
            stack += new
        return found

    def lookups(self, x: Tensor) -> list[Operation]:
        """The lookups through which `x` reaches the ys, if there is no other way."""
        reads = [x, *(read for read in self._readers[x] if isinstance(read.op, Read))]
        uses = [y.op for read in reads for y in self._readers[read] if not isinstance(y.op, Read)]
        is_y = not set(reads).isdisjoint(self._ys)
        return [] if is_y or not all(isinstance(use, Lookup) for use in uses) else uses


class _Entry(NamedTuple):
    x: Tensor
    ys: list[int]
    lookups: list[Operation]
    results: list[tuple[DType, Dims]]
    """The gradient, or the values and indices of a sparse one."""


def _entry(x: Tensor, paths: _Paths, ys: int) -> _Entry:
    reached = [bit for bit in range(ys) if paths.reaches[x] >> bit & 1]
    if not (lookups := paths.lookups(x)):
        return _Entry(x, reached, [], [(x.dtype, x._dims)])
    indices = [lookup.inputs[1] for lookup in lookups]
    once = len(lookups) == 1 and lookups[0]._region is None
    count = product(indices[0]._dims) if once else None
    dtype = int32 if all(ids.dtype is int32 for ids in indices) else int64
    results: list[tuple[DType, Dims]] = [
        (x.dtype, replace(x._dims, 0, (count,))),
        (dtype, (count,)),
    ]
    return _Entry(x, reached, lookups, results)


class _Gradients(Derivative):
    """One backward pass serves all the entries that a run needs."""

    def __init__(
        self, name: str | None, ys: list[Tensor], weights: list[Tensor | None], xs: list[Tensor]
    ) -> None:
        self._ys, self._weights, self._paths = ys, weights, _Paths(ys)
        entries = [
            _entry(x, self._paths, len(ys)) for x in dict.fromkeys(xs) if self._paths.reaches[x]
        ]
        results = [result for entry in entries for result in entry.results]
        super().__init__("gradients", name, arguments=[*ys, *weights], results=results)
        self._entries = [entry for entry in entries for _ in entry.results]  # by output
        carried = {x for loop in enclosing(self._region) for x in loop.variables}
        read = [x for x in self._paths.reaches if carried.intersection(x.op.inputs[:1])]
        arrays = [x for x in read if x.op.inputs[0].dtype is OPAQUE]
        self._walls = [x for x in (*carried, *arrays) if x.dtype.is_floating]

    def of(self, x: Tensor) -> list[Tensor]:
        return [y for y, entry in zip(self.outputs, self._entries, strict=True) if entry.x is x]

    def _needs(self, output: Tensor | None) -> list[Tensor]:
        if output is None:
            return []
        x, ys, _, _ = self._entries[output._index]
        return [x, *(y for i in ys for y in (self._ys[i], self._weights[i]) if y is not None)]

    def _sources(self, output: Tensor) -> list[Tensor]:
        return self._needs(output)

    def _wanted(self, needed: Needed) -> list[_Entry]:
        pairs = zip(self.outputs, self._entries, strict=True)
        return list({entry.x: entry for y, entry in pairs if y in needed.tensors}.values())

    def _declare(self, needed: Needed) -> None:
        entries = self._wanted(needed)
        needed.watched.update([entry.x for entry in entries], self._walls)
        needed.lookups.update(lookup for entry in entries for lookup in entry.lookups)
        needed.differentiated |= self._paths.after(entry.x for entry in entries)

    def _emit(self, code: "Code") -> None:
        entries = self._wanted(code.needed)
        ys = sorted({i for entry in entries for i in entry.ys})
        groups: list[Sequence[Tensor | None]] = [
            [entry.x for entry in entries],
            [self._ys[i] for i in ys],
            [self._weights[i] for i in ys],
            [x for x in self._walls if x in code.needed],
        ]
        again = not code.needed.differentiated.isdisjoint(self.outputs)
        lists = ", ".join(f"[{', '.join(map(code.argument, group))}]" for group in groups)
        call = (
            f"{code.bind(partial(_differentiate, entries, again))}({code.argument(RUN)}, {lists})"
        )
        wanted = {entry.x for entry in entries}
        pairs = zip(self.outputs, self._entries, strict=True)
        code.assign([y for y, entry in pairs if entry.x in wanted], call)


def _differentiate(
    entries: list[_Entry],
    again: bool,
    run: Run,
    xs: list[torch.Tensor],
    ys: list[torch.Tensor],
    weights: list[torch.Tensor | None],
    walls: list[torch.Tensor],
) -> list[torch.Tensor]:
    """`walls` are what enclosing loops carry, past which lie earlier iterations."""
    lookups = [[x for x in run.lookups if x[0] in entry.lookups] for entry in entries]
    inputs = [
        [rows for _, _, rows in found] if entry.lookups else [x]
        for entry, found, x in zip(entries, lookups, xs, strict=True)
    ]
    with ExitStack() as hooks:
        for node in filter(None, (x.grad_fn for x in walls)):
            hooks.enter_context(node.register_hook(lambda *_: (None,)))
        found = iter(_backward(ys, weights, [x for part in inputs for x in part], again))
    results = []
    for entry, x, made in zip(entries, xs, lookups, strict=True):
        if not entry.lookups:
            gradient = next(found)
            results.append(torch.zeros_like(x) if gradient is None else gradient.to_dense())
            continue
        parts = [
            (ids, torch.zeros_like(rows) if g is None else g)
            for (_, ids, rows), g in zip(made, found, strict=False)
            if g is not None or not walls
        ]
        values = [g.reshape(ids.numel(), *x.shape[1:]).to(x.device) for ids, g in parts]
        indices = [ids.flatten().to(x.device) for ids, _ in parts]
        no_indices = torch.empty(0, dtype=entry.results[1][0]._torch, device=x.device)
        results += [torch.cat([x.detach()[:0], *values]), torch.cat([no_indices, *indices])]
    return results


def _backward(
    ys: list[torch.Tensor],
    weights: list[torch.Tensor | None],
    inputs: list[torch.Tensor],
    again: bool,
) -> Sequence[torch.Tensor | None]:
    pairs = [
        (y, torch.ones_like(y) if weight is None else weight.to(y.device))
        for y, weight in zip(ys, weights, strict=True)
        if y.requires_grad
    ]
    if not (pairs and inputs):
        return [None] * len(inputs)
    outputs, seeds = zip(*pairs, strict=True)
    return torch.autograd.grad(
        outputs, inputs, seeds, retain_graph=True, create_graph=again, allow_unused=True
    )


def _listed(x: Any) -> list[Any]:
    return list(x) if isinstance(x, list | tuple) else [x]


@builds
def gradients(ys: Any, xs: Any, grad_ys: Any = None, name: str | None = None) -> list[Any]:
    """The gradient of the sum of `ys`, weighted by `grad_ys`, for each of `xs`.

    Args:
        ys: A tensor, or a list of them.
        xs: A tensor or variable, or a list of them.
        grad_ys: For each of `ys`, weights of its shape and dtype, or None for ones.

    Returns:
        A list with an entry for each of `xs`. It is None if no differentiable path exists, and an
            `IndexedSlices` if its `x` is only looked up in.

    Examples:
        >>> x = tf.constant([1.0, 3.0])
        >>> tf.gradients(x * x, x)[0].eval().tolist()
        [2.0, 6.0]
    """
    ys = list(map(convert, _listed(ys)))
    xs = [x._first_read if isinstance(x, Variable) else convert(x) for x in _listed(xs)]
    require_visible(*xs)
    given = [None] * len(ys) if grad_ys is None else _listed(grad_ys)
    if len(given) != len(ys):
        raise ValueError(f"there are {len(given)} grad_ys for {len(ys)} ys")
    weights = [None if g is None else _weight(g, y) for g, y in zip(given, ys, strict=True)]
    operation = _Gradients(name, ys, weights, xs)
    found = [operation.of(x) for x in xs]
    return [
        IndexedSlices(parts[0], parts[1], shape(x)) if len(parts) == 2 else next(iter(parts), None)
        for x, parts in zip(xs, found, strict=True)
    ]


def _weight(value: Any, y: Tensor) -> Tensor:
    weight = operand(convert(value, y.dtype), [y.dtype])
    merge(weight._dims, y._dims)
    return weight

"""Write an operation's stages as C++ functions of a tile, which is a few calls of one step.

Between two products, all statements share one loop over the calls, and their values stay on the
stack. `kernel.h` has the `Tile` and the functions of numbers.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from treefold._compile.formulas import ADD
from treefold._compile.stages import Stages
from treefold._compile.statements import Buffer, Loop, Product, View, read_by
from treefold._compile.watch import Unfusable

_TYPES = {
    **{torch.float32: "float", torch.float64: "double", torch.bool: "bool"},
    **{torch.int64: "int64_t", torch.int32: "int32_t", torch.int16: "int16_t"},
    **{torch.int8: "int8_t", torch.uint8: "uint8_t"},
}
_MAX_ON_STACK, _MAX_ROW = 2**12, 2**22  # bytes


class CppSource:
    def __init__(self, stages: Stages, levels: int) -> None:
        self._stages, self._names = stages, dict[Buffer, str]()
        self._whole = {*stages.saved, *(x for x, *_ in stages.drawn)}
        self.pointers: dict[Any, int] = {}
        """The tile's `data`: buffers, a role with a slot, and products' packed weights."""
        self.scratch = [0] * levels
        """The bytes that a tile needs for each row of each level."""
        self._all_tangents = (1 << len(stages.results)) - 1
        lines = ['#include "kernel.h"']
        lines += self._functions(forward=stages.forward)
        self.in_forward = len(self.pointers)
        self.in_backward: dict[Any, None] = {}
        lines += self._functions(backward=stages.backward, scatter=stages.scatter)
        self.text = "\n".join(lines)

    def _functions(self, **parts: list[Any]) -> Iterator[str]:
        """Functions that run one after another, and share their scratch memory."""
        self._is_backward = "backward" in parts
        runs = {name: _runs(statements) for name, statements in parts.items()}
        users: defaultdict[Buffer, set[Any]] = defaultdict(set)
        for run in (run for own in runs.values() for run in own):
            for place, (level, statements) in enumerate(_by_level(run)):
                for x in statements:
                    for buffer in (x.out.buffer, *read_by(x)):
                        inner = place if level and level == buffer.level else None
                        users[buffer].add(
                            (id(run), inner) if type(x) is Loop else len(users[buffer])
                        )
                        users[buffer].update([-1, -2] if type(x) is Product else [])
        kept = self._whole | (set(self._stages.emitted) if self._is_backward else set())
        loose = [x for x in users if x.role == "own" and x.level is not None and x not in kept]
        self._local = {x for x in loose if len(users[x]) == 1 and _bytes(x) <= _MAX_ON_STACK}
        self._kept, scratch = kept, [x for x in loose if x not in self._local]
        for level, before in enumerate(self.scratch):
            self.scratch[level] = max(
                before, sum(_bytes(x) + 8 for x in scratch if x.level == level)
            )
        if max(self.scratch) > _MAX_ROW:
            raise Unfusable("its rows are too large")
        for name, own in runs.items():
            yield f'extern "C" bool {name}(const Tile& t) {{'
            yield "bool bad = false; char* free = t.scratch;"
            for x in scratch:
                count = f"t.count[{x.level}] * {x.size}"
                yield f"auto {self._name(x)}s = tf::take<{_type(x)}>(free, {count});"
            for run in own:
                yield from self._product(run[0]) if type(run[0]) is Product else self._rows(run)
            yield from self._zero_dead_rows() if name == "backward" else ()
            yield "return bad; }"

    def _name(self, x: Buffer) -> str:
        return self._names.setdefault(x, f"b{len(self._names)}")

    def _data(self, key: Any, x: Buffer) -> str:
        if self._is_backward:
            self.in_backward[key] = None
        return f"(({_type(x)}*)t.data[{self.pointers.setdefault(key, len(self.pointers))}])"

    def _start(self, x: Buffer) -> str:
        """Where the tile's first row of one of its own buffers is."""
        if x not in self._kept:
            return f"{self._name(x)}s"
        done = "saved" if x in self._whole else "emitted"
        return f"({self._data(x, x)} + (t.{done}[{x.level}] + t.first[{x.level}]) * {x.size})"

    def _declare(self, x: Buffer) -> str:
        name, type, row = self._name(x), _type(x), "member" if x.level else "call"
        if x in self._local:
            return f"alignas(64) {type} {name}[{max(x.size, 1)}];"
        if x.role in ("count", "owners"):
            return f"const {type} {name}[] = {{{type}({row if x.role == 'count' else 'call'})}};"
        if x.level is None:
            address = self._data(x, x)
        elif x.role == "offsets":
            address = f"t.offsets[{x.slot}] + call"
        elif x.role == "own":
            address = f"{self._start(x)} + ({row} - t.first[{x.level}]) * {x.size}"
        else:
            rows = "arguments" if x.role in ("argument", "gradient") else "results"
            address = f"{self._data((x.role, x.slot), x)} + t.{rows}[{x.slot}][{row}] * {x.size}"
        return f"auto {name} = {address};"

    def _rows(self, run: list[Loop]) -> Iterator[str]:
        def buffers(statements: Sequence[Loop]) -> list[Buffer]:
            return list(dict.fromkeys(y for x in statements for y in (x.out.buffer, *read_by(x))))

        yield "for (int64_t call = t.first[0]; call < t.first[0] + t.count[0]; call++) {"
        if run[0] in self._stages.scatter:
            yield "if (t.discarded && t.discarded[call]) continue;"
        yield from (self._declare(x) for x in buffers(run) if not x.level)
        for level, statements in _by_level(run):
            offsets = f"t.offsets[{level}]"
            yield (
                f"for (int64_t member = {offsets}[call]; member < {offsets}[call + 1]; member++)"
                * bool(level)
            )
            yield "{"
            yield from (self._declare(x) for x in buffers(statements) if x.level)
            yield from map(self._guarded, statements)
            yield "}"
        yield "}"

    def _guarded(self, x: Loop) -> str:
        """What only dead results lead to is zero, never NaN."""
        tangents = 0
        for buffer in read_by(x):
            tangents |= buffer.tangents
        if x.out.buffer.role == "gradient":
            return (
                f"if (t.tracked >> {x.out.buffer.slot} & 1 && t.live & {tangents}) {self._loop(x)}"
            )
        if tangents in (0, self._all_tangents):
            return self._loop(x)
        zeros = "{}" if x.combine else self._loop(Loop(x.out, "0", [], x.level, x.dtype))
        return f"if (t.live & {tangents}) {self._loop(x)} else {zeros}"

    def _loop(self, x: Loop) -> str:
        views = [y for y in (x.out, *x.inputs) if type(y) is View]
        indices = [y.lookup for y in views if y.lookup]
        dims = _dimensions(x.out.shape, views + [index.view for index in indices])

        def element(view: View) -> str:
            strides = [view.strides[dim] for dim, _ in dims]
            terms = [f"i{depth} * {stride}" for depth, stride in enumerate(strides) if stride]
            terms += (
                [f"j{indices.index(view.lookup)} * {view.lookup.stride}"] if view.lookup else []
            )
            return f"{self._name(view.buffer)}[{' + '.join([str(view.offset), *terms])}]"

        heads = [
            f"for (int i{i} = 0; i{i} < {size}; i{i}++) {{" for i, (_, size) in enumerate(dims)
        ]
        inner = dims[-1][0] if dims else None
        lookups = "".join(
            f"auto j{i} = tf::checked({element(view)}, {size}, {int(wraps)}, bad);"
            for i, (view, _, size, wraps) in enumerate(indices)
        )
        is_regular = inner is not None and "bad" not in x.formula
        is_regular = is_regular and not any(y.view.strides[dims[-1][0]] for y in indices)
        inputs = [f"T({element(y) if type(y) is View else _literal(y)})" for y in x.inputs]
        out, value = element(x.out), f"{_type(x.out.buffer)}({x.formula.format(*inputs)})"
        body = f"{out} = {x.combine.format(out, value) if x.combine else value};"
        if inner is None or not is_regular:
            heads.append("{")
            body = lookups + body
        elif x.out.strides[inner]:
            heads[-1] = f'{lookups} _Pragma("omp simd") {heads[-1]}'
        elif x.combine == ADD:
            heads[-1] = f'{lookups} T sum = 0; _Pragma("omp simd reduction(+:sum)") {heads[-1]}'
            body = f"sum += {value}; }} {{ {out} += sum;"
        else:
            heads[-1] = lookups + heads[-1]
        return f"{{ using T = {_type(x)}; {' '.join(heads)} {body} {'}' * len(heads)} }}"

    def _product(self, x: Product) -> Iterator[str]:
        (depth, width), out = x.weight.shape, self._start(x.out.buffer)
        rows = f"t.count[{x.level}] * {x.out.buffer.size // max(width, 1)}"
        weight, tangents = self._data(x, x.out.buffer), x.out.buffer.tangents
        call = (
            f"tf::product(t, {self._start(x.x.buffer)}, {weight}, {out}, {rows}, {depth}, {width});"
        )
        if tangents:
            call = f"if (t.live & {tangents} && t.tracked & {self._stages.serves[x]}) {call}"
            call += f" else tf::zero({out}, {rows} * {width});"
        yield call

    def _zero_dead_rows(self) -> Iterator[str]:
        """A layer's input may be infinite, and must not meet its gradient of zero."""
        for x in self._stages.emitted:
            tangents = 0
            for reader in self._stages.after:
                tangents |= reader.results[0].buffer.tangents * (x in read_by(reader))
            count = f"t.count[{x.level}] * {x.size}"
            yield f"if (!(t.live & {tangents})) tf::zero({self._start(x)}, {count});"


def _runs(statements: list[Any]) -> list[list[Any]]:
    """Each product alone, and the loops between them together."""
    return [list(run) for _, run in groupby(statements, lambda x: type(x) is Product and x)]


def _by_level(run: list[Any]) -> list[tuple[int, list[Any]]]:
    """Statements on members share a loop, until one has written to their call's row."""
    parts: list[tuple[int, list[Any]]] = []
    for x in run:
        last = parts[-1][1][-1] if parts else None
        if last is None or last.level != x.level or last.out.buffer.level != last.level:
            parts.append((x.level, []))
        parts[-1][1].append(x)
    return parts


def _dimensions(shape: tuple[int, ...], views: list[View]) -> list[tuple[int, int]]:
    """Each loop's dimension and size, outermost first, with those joined that can be."""
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    dims.sort(key=lambda dim: -sum(x.strides[dim] for x in views))
    loops: list[tuple[int, int]] = []
    for dim in dims:
        joins = loops and all(x.strides[loops[-1][0]] == x.strides[dim] * shape[dim] for x in views)
        loops.append((dim, shape[dim] * (loops.pop()[1] if joins else 1)))
    return loops


def _type(x: Buffer | Loop) -> str:
    if x.dtype not in _TYPES:
        raise Unfusable(f"it has {str(x.dtype).removeprefix('torch.')} numbers")
    return _TYPES[x.dtype]


def _bytes(x: Buffer) -> int:
    return x.size * x.dtype.itemsize


def _literal(x: Any) -> str:
    if isinstance(x, float) and not math.isfinite(x):
        return "tf::nan" if math.isnan(x) else "-tf::infinity" if x < 0 else "tf::infinity"
    if isinstance(x, float):
        return repr(x)
    return f"int64_t({x % 2**64}ull)" if isinstance(x, int) else "0"

"""Write an operation's stages as C++ functions of a tile, which is a few calls of one step.

Between two products, all statements share one loop over the calls, and their values stay on the
stack. `kernel.h` has the `Tile` and the functions of numbers.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import torch

from treefold._compile.errors import Unfusable
from treefold._compile.formulas import ADD, literal
from treefold._compile.stages import Stages
from treefold._compile.statements import Buffer, DataKey, Loop, Product, View, read_by, tangents_of

_S = TypeVar("_S", bound=Loop | Product)
_TYPES = {
    **{torch.float32: "float", torch.float64: "double", torch.bool: "bool"},
    **{torch.int64: "int64_t", torch.int32: "int32_t", torch.int16: "int16_t"},
    **{torch.int8: "int8_t", torch.uint8: "uint8_t"},
}
_MAX_ON_STACK, _MAX_ROW = 2**12, 2**22  # bytes


class CppSource:
    def __init__(self, stages: Stages, levels: int) -> None:
        self._stages, self._names = stages, dict[Buffer, str]()
        self._whole = {*stages.saved, *(x.buffer for x in stages.drawn)}
        self.pointers: dict[DataKey, int] = {}
        """The place of each address in the tile's `data`."""
        self.scratch = [0] * levels
        """The bytes that a tile needs for each row of each level."""
        self._all_tangents = (1 << len(stages.results)) - 1
        lines = ['#include "kernel.h"']
        lines += self._functions(forward=stages.forward)
        self.in_backward: dict[DataKey, None] = {}
        lines += self._functions(backward=stages.backward, scatter=stages.scatter)
        self.text, self.size = "\n".join(lines), len(stages.forward) + len(stages.backward)

    def _functions(self, **parts: Sequence[Loop | Product]) -> Iterator[str]:
        """Write functions that run one after another, and share their scratch memory."""
        self._is_backward = "backward" in parts
        runs = {name: _runs(statements) for name, statements in parts.items()}
        users: defaultdict[Buffer, set[Hashable]] = defaultdict(set)
        for run in (run for own in runs.values() for run in own):
            for place, (level, statements) in enumerate(_by_level(run)):
                for buffer in _buffers(statements):
                    inner = place if level and level == buffer.level else None
                    # A product needs all the tile's rows, so it counts as two users.
                    users[buffer].update([(id(run), inner)] if type(run[0]) is Loop else [-1, -2])
        kept = self._whole | (set(self._stages.emitted) if self._is_backward else set())
        loose = [x for x in users if x.role == "own" and x.level is not None and x not in kept]
        self._local = {x for x in loose if len(users[x]) == 1 and _bytes(x) <= _MAX_ON_STACK}
        self._kept, scratch = kept, [x for x in loose if x not in self._local]
        for level, before in enumerate(self.scratch):
            needed = sum(_bytes(x) + 64 for x in scratch if x.level == level)
            self.scratch[level] = max(before, needed)
        if max(self.scratch) > _MAX_ROW:
            raise Unfusable("its rows are too large")
        for name, own in runs.items():
            yield f'extern "C" bool {name}(const Tile& t) {{'
            yield "bool bad = false; char* free = t.scratch;"
            for buffer in scratch:
                count = f"t.count[{buffer.level}] * {buffer.size}"
                yield f"auto {self._name(buffer)}s = tf::take<{_type(buffer)}>(free, {count});"
            for run in own:
                yield from (self._product(x) for x in run if type(x) is Product)
                if loops := [x for x in run if type(x) is Loop]:
                    yield from self._rows(loops)
            yield from self._zero_dead_rows() if name == "backward" else ()
            yield "return bad; }"

    def _name(self, x: Buffer) -> str:
        return self._names.setdefault(x, f"b{len(self._names)}")

    def _data(self, key: DataKey, x: Buffer) -> str:
        if self._is_backward:
            self.in_backward[key] = None
        return f"(({_type(x)}*)t.data[{self.pointers.setdefault(key, len(self.pointers))}])"

    def _start(self, x: Buffer) -> str:
        """Return the address of the tile's first row in one of the operation's own buffers."""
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
        yield "for (int64_t call = t.first[0]; call < t.first[0] + t.count[0]; call++) {"
        if run[0] in self._stages.scatter:
            yield "if (t.discarded && t.discarded[call]) continue;"
        yield from (self._declare(x) for x in _buffers(run) if not x.level)
        for level, statements in _by_level(run):
            offsets = f"t.offsets[{level}]"
            members = f"for (int64_t member = {offsets}[call]; member < {offsets}[call + 1]; "
            yield f"{members}member++)" if level else ""
            yield "{"
            yield from (self._declare(x) for x in _buffers(statements) if x.level)
            yield from map(self._guarded, statements)
            yield "}"
        yield "}"

    def _guarded(self, x: Loop) -> str:
        """Write a loop so that what only dead results lead to is zero, never NaN."""
        tangents, out = tangents_of(read_by(x)), x.out.buffer
        if out.role == "gradient":
            return f"if (t.tracked >> {out.slot} & 1 && t.live & {tangents}) {self._loop(x)}"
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
            if view.lookup:
                terms.append(f"j{indices.index(view.lookup)} * {view.lookup.stride}")
            return f"{self._name(view.buffer)}[{' + '.join([str(view.offset), *terms])}]"

        heads = [f"for (int i{i} = 0; i{i} < {n}; i{i}++) {{" for i, (_, n) in enumerate(dims)]
        inner = dims[-1][0] if dims else None
        lookups = "".join(
            f"auto j{i} = tf::checked({element(view)}, {size}, {int(wraps)}, bad);"
            for i, (view, _, size, wraps) in enumerate(indices)
        )
        is_regular = inner is not None and "bad" not in x.formula
        is_regular = is_regular and not any(y.view.strides[dims[-1][0]] for y in indices)
        inputs = [f"T({element(y) if type(y) is View else literal(y)})" for y in x.inputs]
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

    def _product(self, x: Product) -> str:
        (depth, width), out = x.weight.shape, self._start(x.out.buffer)
        rows = f"t.count[{x.level}] * {x.out.buffer.size // max(width, 1)}"
        weight, tangents = self._data(x, x.out.buffer), x.out.buffer.tangents
        start = self._start(x.x.buffer)
        call = f"tf::product(t, {start}, {weight}, {out}, {rows}, {depth}, {width});"
        if tangents:
            call = f"if (t.live & {tangents} && t.tracked & {self._stages.serves[x]}) {call}"
            call += f" else tf::zero({out}, {rows} * {width});"
        return call

    def _zero_dead_rows(self) -> Iterator[str]:
        """Zero what is emitted only for dead results, since an infinite input would give NaN."""
        for x in self._stages.emitted:
            readers = [y for y in self._stages.after if x in read_by(y)]
            tangents = tangents_of(y.results[0].buffer for y in readers)
            count = f"t.count[{x.level}] * {x.size}"
            yield f"if (!(t.live & {tangents})) tf::zero({self._start(x)}, {count});"


def _buffers(statements: Sequence[Loop | Product]) -> list[Buffer]:
    return list(dict.fromkeys(y for x in statements for y in (x.out.buffer, *read_by(x))))


def _runs(statements: Sequence[Loop | Product]) -> list[list[Loop | Product]]:
    """Group the statements: each product alone, and the loops between them together."""
    return [list(run) for _, run in groupby(statements, lambda x: type(x) is Product and x)]


def _by_level(run: list[_S]) -> list[tuple[int, list[_S]]]:
    """Group statements by level. A group of members ends once it writes to their call's row."""
    parts: list[tuple[int, list[_S]]] = []
    for x in run:
        last = parts[-1][1][-1] if parts else None
        if last is None or last.level != x.level or last.out.buffer.level != last.level:
            parts.append((x.level, []))
        parts[-1][1].append(x)
    return parts


def _dimensions(shape: tuple[int, ...], views: list[View]) -> list[tuple[int, int]]:
    """Return each loop's dimension and size, outermost first. Contiguous loops are joined."""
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

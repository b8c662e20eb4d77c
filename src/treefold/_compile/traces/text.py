"""Write a kernel as C++ that takes the calls tile by tile.

Each statement becomes a function of a tile, and equal statements share one. A *table* has a row for
each call and one more, with the values of the variables and the places where its numbers start.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from treefold._compile.formulas import FORMULAS, REDUCTIONS, literal
from treefold._compile.traces.code import (
    Access,
    Area,
    Assign,
    Expression,
    Extent,
    Instruction,
    Length,
    Multiply,
    Number,
    Real,
    Term,
    accesses_of,
    factor_of,
    parts_of,
    usual,
    variables_of,
    volume,
    written,
)
from treefold._compile.traces.kernel import Kernel
from treefold._compile.traces.products import is_weight

ALIGNMENT = 64  # bytes
_TYPES = {torch.float32: "float", torch.float64: "double", torch.bool: "uint8_t"}
_TYPES |= {torch.int64: "int64_t", torch.int32: "int32_t"}
_FORMULAS = FORMULAS | {
    "detach": "{0}",
    "checked": "tf::checked({0}, {1}, {2}, bad)",
    "required": "(bad |= !{0})",
}
_COMBINED = {name: formula for name, (_, formula) in REDUCTIONS.items()}
_COMBINED["shift"] = "{0} > {1} ? {0} : {1}"
_SIMD, _NARROW = '_Pragma("omp simd")', 4
_IN_VECTORS = {"sum": ("+", "0"), "shift": ("max", "-tf::infinity")}
_LANES = 16
_Variables = tuple[int, ...]


class TableColumn(NamedTuple):
    """A variable's values, the running sums of a product of variables, or an operand's picks."""

    kind: Literal["value", "start", "pick"]
    of: _Variables


class Packed(NamedTuple):
    """A shared operand, viewed as a matrix that the runtime has packed."""

    operand: int
    offset: int
    depth: int
    width: int
    down: int
    across: int


class Pass(NamedTuple):
    """What a launch must give to forward or backward."""

    data: list[Area | Packed]
    scratch: dict[int, int]
    """The bytes that a tile needs for each unit of a column."""
    slack: int
    """The further bytes that alignment may take."""


class _Loop(NamedTuple):
    size: Length
    dim: int


class KernelText:
    """The C++ of a kernel, as `text`, with what its two functions need."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._functions = kernel, dict[str, str]()
        self._has_masks = torch.backends.cpu.get_cpu_capability() == "AVX512"
        self.columns = {TableColumn("start", ()): 0}
        self._slots = {x: i for own in (kernel.inputs, kernel.gradients) for i, x in enumerate(own)}
        self.saved = Counter[int]()
        """The bytes that are saved for each unit of a column."""
        for area in kernel.saved:
            self.saved[self._column(area)] += _bytes(area)
        self._lines: list[str] = []
        self.forward = self._pass("forward", kernel.forward)
        self.backward = self._pass("backward", kernel.backward)
        head = "static __attribute__((noinline)) bool"
        functions = [f"{head} {name}{body}" for body, name in self._functions.items()]
        self.text = "\n".join([f"constexpr int W = {len(self.columns)};", *functions, *self._lines])
        self.size = len(functions)

    def _place(self, column: TableColumn) -> int:
        return self.columns.setdefault(column, len(self.columns))

    def _column(self, x: Area) -> int:
        """Return the column that says where each call's part of an area starts."""
        if x.role == "picked":
            return self._place(TableColumn("pick", (self._slots[x],)))
        return self._place(TableColumn("start", variables_of(x.size)))

    def _length(self, x: Length) -> str:
        columns = [self._place(TableColumn("value", (y,))) for y in variables_of(x)]
        return " * ".join([str(factor_of(x)), *[f"c[{y}]" for y in columns]])

    def _in_tile(self, x: Length) -> str:
        """Return the sum of a length over the calls of the tile."""
        column = self._place(TableColumn("start", variables_of(x)))
        return f"(last[{column}] - first[{column}]) * {factor_of(x)}"

    def _pass(self, name: str, statements: Sequence[Instruction]) -> Pass:
        """Write a function that gives each thread its tiles, and runs the statements on each."""
        self._data: list[Area | Packed] = []
        self._pointers: dict[Area | Packed, str] = {}
        declared, scratch, slots = self._allocate(statements)
        calls = list(map(self._guarded, statements))
        for place, x in enumerate(self._data):
            is_summed = isinstance(x, Area) and x.role == "shared" and x.tangents
            lane = f" + lane * {self._length(x.size)}" if is_summed else ""  # type: ignore[union-attr]
            declared.append(f"auto d{place} = ({self._type(x)}*)job.data[{place}]{lane};")
        start, end = "job.lanes[lane]", "job.lanes[lane + 1]"
        tiles = f"tile = {start}; tile < {end}; tile++"
        tiles = tiles if name == "forward" else f"tile = {end} - 1; tile >= {start}; tile--"
        self._lines += [
            f"bool {name}(const Launch& job) {{ bool bad = false;",
            '_Pragma("omp parallel for num_threads(job.threads) reduction(|:bad)")',
            "for (int64_t lane = 0; lane < job.threads; lane++)",
            f"for (int64_t {tiles}) {{",
            "auto first = job.table + W * job.tiles[tile];",
            "auto last = job.table + W * job.tiles[tile + 1];",
            "auto end = job.table + W * job.tiles[job.lanes[job.threads]];",
            "char *free = job.scratch + lane * job.room, *kept = job.saved;",
            *declared,
            *calls,
            "} return bad; }",
        ]
        return Pass(self._data, scratch, ALIGNMENT * slots)

    def _allocate(self, statements: Sequence[Instruction]) -> tuple[list[str], Counter[int], int]:
        """Give the kernel's own areas their memory, which an area takes over when another ends."""
        lines, scratch, slots = list[str](), Counter[int](), 0
        for place, area in enumerate(self._kernel.saved):
            count = f"end[{self._column(area)}] * {_bytes(area)}"
            lines.append(f"char* k{place} = tf::take<char>(kept, {count});")
            self._pointers[area] = f"({self._type(area)}*)k{place}"
        used = [
            [y.area for y in accesses_of(x) if y.area and y.area.role == "own"] for x in statements
        ]
        ends = {x: i for i, own in enumerate(used) for x in own if x not in self._pointers}
        unused, names = defaultdict[tuple[int, int], list[str]](list), dict[Area, str]()
        for place, own in enumerate(used):
            for area in dict.fromkeys(x for x in own if x not in self._pointers):
                column, size = key = self._column(area), _bytes(area)
                if not unused[key]:
                    count = f"(last[{column}] - first[{column}]) * {size}"
                    start = f"tf::take<char>(free, {count}) - first[{column}] * {size}"
                    lines.append(f"char* s{slots} = {start};")
                    unused[key], slots = [f"s{slots}"], slots + 1
                    scratch[column] += size
                names[area] = unused[key].pop()
                self._pointers[area] = f"({self._type(area)}*){names[area]}"
            for area in dict.fromkeys(x for x in own if ends.get(x) == place):
                unused[self._column(area), _bytes(area)].append(names[area])
        return lines, scratch, slots

    def _type(self, x: Area | Packed) -> str:
        return _TYPES[(self._kernel.inputs[x.operand] if isinstance(x, Packed) else x).dtype]

    def _pointer(self, x: Area | Packed) -> str:
        if x not in self._pointers:
            self._pointers[x] = f"d{len(self._data)}"
            self._data.append(x)
        return self._pointers[x]

    def _guarded(self, x: Instruction) -> str:
        """Write the call of a statement. What only dead results lead to is zero, and never NaN."""
        self._parameters: dict[Area | Packed, str] = {}
        body = " ".join(self._multiply(x) if isinstance(x, Multiply) else self._assign(x))
        own = [f"{self._type(y)}* __restrict {name}" for y, name in self._parameters.items()]
        given = ["const Launch& job", "const int64_t* first", "const int64_t* last", *own]
        body = f"({', '.join(given)}) {{ bool bad = false; {body} return bad; }}"
        name = self._functions.setdefault(body, f"f{len(self._functions)}")
        pointers = ", ".join(map(self._pointer, self._parameters))
        # Later statements may trust what a failed one has checked.
        line = f"{{ if ({name}(job, first, last, {pointers})) {{ bad = true; break; }} }}"
        if not x.tangents:
            return line
        area, line = written(x), f"if (job.live & {x.tangents}) {line}"
        if x.combine or area.tangents == x.tangents:
            return line
        start = f"{self._pointer(area)} + first[{self._column(area)}] * {factor_of(area.size)}"
        return f"{line} else tf::zero({start}, {self._in_tile(area.size)});"

    def _parameter(self, x: Area | Packed) -> str:
        return self._parameters.setdefault(x, f"p{len(self._parameters)}")

    def _start(self, x: Access) -> str:
        """Return the index of an access's first number, in the call that `c` is the row of."""
        terms = list(map(self._length, x.offset))
        if x.area and x.area.role != "shared":
            terms.append(f"c[{self._column(x.area)}] * {factor_of(x.area.size)}")
        return " + ".join(terms) or "0"

    def _assign(self, x: Assign) -> Iterator[str]:
        loops = _loops(x, accesses := accesses_of(x))
        is_flat = _spans_calls(x, loops, accesses)
        counts = [self._length(loop.size) for loop in loops] or ["1"]
        if is_flat:
            counts[0] = self._in_tile(loops[0].size)
        yield "{ auto c = first;" if is_flat else "for (auto c = first; c < last; c += W) {"
        yield from (f"const int64_t n{i} = {count};" for i, count in enumerate(counts))
        lines, elements, names = dict[Access, str](), dict[Access, str](), dict[str, str]()
        for y in reversed(accesses):  # so that an index comes before what it is used for
            if y not in elements:
                yield from self._address(y, loops, lines, elements)
        for y in dict.fromkeys(accesses[1:]):  # a load under a condition would not be vectorised
            if y != x.out and elements[y].endswith("_line[0]"):
                lines[y] += f" const auto {(name := elements[y][:-3])}_only = {elements[y]};"
                elements[y] = f"{name}_only"
        *outer, last = range(len(counts))
        is_narrow = _is_narrow(x, loops)
        for i in outer:
            simd = _SIMD * (is_narrow and i == outer[-1])
            yield f"{simd} for (int64_t i{i} = 0; i{i} < n{i}; i{i}++) {{"
        yield from lines.values()
        value = f"{_TYPES[x.out.dtype]}({self._value(x.value, elements, names)})"
        body = " ".join(f"auto {name} = {formula};" for formula, name in names.items())
        is_short = bool(loops) and not (is_flat and not outer) and _is_ragged(loops[-1].size)
        dim = loops[-1].dim if loops else None
        out, has_mask = elements[x.out], is_short and self._has_masks
        if is_narrow:
            combined = _COMBINED.get(x.combine, "{1}").format(out, value)
            yield f'_Pragma("GCC unroll {_NARROW}") for (int64_t i = 0; i < n{last}; i++)'
            yield f"{{ {body} {out} = {combined}; }}"
        else:
            yield _innermost(x, dim, f"n{last}", has_mask, body, out, value)
        yield "}" * len(counts)

    def _address(
        self,
        x: Access,
        loops: Sequence[_Loop],
        lines: dict[Access, str],
        elements: dict[Access, str],
    ) -> Iterator[str]:
        """Note where an access's line starts, outside the innermost loop, and its element there."""
        name, inner = f"a{len(elements)}", loops[-1].dim if loops else None
        yield f"auto {name} = {self._parameter(x.area) if x.area else 0} + {self._start(x)};"
        steps = [
            ("i" if y.dim == inner else f"i{i}", x.strides[y.dim], y.dim == inner)
            for i, y in enumerate(loops)
        ]
        steps += [
            (elements[y], n, inner is not None and bool(y.strides[inner])) for y, n in x.lookups
        ]
        terms = [f"{name}", "0"]
        for place, (index, stride, is_inner) in enumerate(steps):
            if stride:
                yield f"const int64_t {name}_{place} = {self._length(stride)};"
                terms[is_inner] += f" + {index} * {name}_{place}"
        lines[x] = f"auto {name}_line = {terms[0]};"
        elements[x] = f"{name}_line[{terms[1]}]" if x.area else f"({name}_line + {terms[1]})"

    def _value(
        self, x: Expression | Number, elements: dict[Access, str], names: dict[str, str]
    ) -> str:
        """Return the name of an expression's value. `names` gets the formula of each new one."""
        if isinstance(x, Access):
            formula = elements[x]
        elif isinstance(x, Real):
            formula = f"__builtin_bit_cast(double, c[{self._place(TableColumn('value', x))}])"
        elif isinstance(x, Extent):
            formula = self._length(x)
        elif isinstance(x, int | float):
            return literal(x)
        else:
            inner, outer = ("bool" if y is torch.bool else _TYPES[y] for y in (x.inner, x.dtype))
            args = [f"{inner}({self._value(y, elements, names)})" for y in x.args]
            if x.name == "where":  # a condition that is a float keeps the loop in one width
                args[0] = self._value(x.args[0], elements, names)
            formula = f"{outer}({_FORMULAS[x.name].format(*args, alpha=f'{inner}(1)')})"
        return names.setdefault(formula, f"v{len(names)}")

    def _multiply(self, x: Multiply) -> Iterator[str]:
        *stack, rows, depth, width = x.shape
        sizes, accesses = list(map(self._length, (rows, depth, width))), (x.out, x.x, x.y)
        along_rows = not stack and is_weight(x.y) and _lie_end_to_end(rows, 0, x.out, x.x)
        along_depth = not stack and is_weight(x.out) and _lie_end_to_end(depth, 1, x.x)
        if along_depth := along_depth and _lie_end_to_end(depth, 0, x.y):
            sizes[1] = self._in_tile(depth)
        elif along_rows:
            sizes[0] = self._in_tile(rows)
        is_flat = along_rows or along_depth
        yield "{ auto c = first;" if is_flat else "for (auto c = first; c < last; c += W) {"
        for i, size in enumerate(stack):
            yield f"for (int64_t i{i} = 0; i{i} < {self._length(size)}; i{i}++)"
        matrices = []
        for y, dim in zip(accesses, (0, 1, 0) if along_depth else (0, 0, 0), strict=True):
            assert y.area is not None
            strides = list(map(self._length, y.strides[-2:]))
            if y is x.y and is_weight(y) and not variables_of(depth * width):
                numbers = sum(y.offset), depth, width, *y.strides[-2:]  # type: ignore[arg-type]
                matrices.append(f"{{{self._parameter(Packed(self._slots[y.area], *numbers))}}}")  # type: ignore[arg-type]
                continue
            if is_flat and y.area.role != "shared" and not y.strides[dim]:  # a call has one line
                strides[dim] = str(factor_of(y.area.size))
            steps = "".join(f" + i{i} * {self._length(n)}" for i, n in enumerate(y.strides[:-2]))
            start = f"{self._parameter(y.area)} + {self._start(y)}{steps}"
            matrices.append(f"{{{start}, {', '.join(strides)}}}")
        how = f"{int(bool(x.combine))}, {int(matrices[2].count(',') == 0)}"
        function = f"job.multiply_{_TYPES[x.out.dtype]}s"
        yield f"{function}({', '.join(matrices)}, {', '.join(sizes)}, {how}); }}"


def _bytes(x: Area) -> int:
    return factor_of(x.size) * x.dtype.itemsize


def _is_ragged(size: Length) -> bool:
    return isinstance(size, Extent) or (size > 2 and size % _LANES > 0)


def _may_fail(x: Assign) -> bool:
    return any("bad" in _FORMULAS[y.name] for y in parts_of(x.value) if isinstance(y, Term))


def _is_narrow(x: Assign, loops: Sequence[_Loop]) -> bool:
    """Tell whether vectors should run along the last loop but one, as for a list of points."""
    if len(loops) < 2 or x.combine == "running" or x.out.lookups or _may_fail(x):
        return False
    (length, along), (width, across) = loops[-2:]
    step, stride = x.out.strides[along], x.out.strides[across]
    if not (type(width) is int and type(step) is int and type(stride) is int):
        return False
    is_apart = abs(step) >= max(width * abs(stride), 1)  # so that no two lanes write one place
    return is_apart and width <= _NARROW and usual(length) >= 2 * _LANES


def _innermost(
    x: Assign, dim: int | None, count: str, is_masked: bool, body: str, out: str, value: str
) -> str:
    """Write a statement's innermost loop, whose index is `i`, in vectors where that can be done.

    If it `is_masked`, the last vector is cut short, which spares a loop over the numbers left over.
    """
    type, combined = _TYPES[x.out.dtype], _COMBINED.get(x.combine, "{1}").format
    plain, simd = f"for (int64_t i = 0; i < {count}; i++)", _SIMD
    write = f"{body} {out} = {combined(out, value)};"
    if x.combine == "running" and x.shape[-1] != 1:
        return f"{type} sum = 0; {plain} {{ {body} {out} = sum += {value}; }}"
    if dim is None or _may_fail(x) or any(y.strides[dim] for y, _ in x.out.lookups):
        return f"{plain} {{ {write} }}"
    lanes = f"{simd} for (int j = 0; j < {_LANES}; j++)"
    masked = (
        f"for (int64_t at = 0; at < {count}; at += {_LANES}) {{ "
        f"const int left = tf::minimum<int64_t>({count} - at, {_LANES}); "
        f"{lanes} if (j < left) {{ const int64_t i = at + j;"
    )
    if x.out.strides[dim]:
        return f"{masked} {write} }} }}" if is_masked else f"{simd} {plain} {{ {write} }}"
    adding = f"{{ {body} sum = {combined('sum', value)}; }} {out} = sum;"
    if x.combine in ("amax", "amin") and usual(x.shape[dim]) >= 4 * _LANES:
        start = out  # which each lane may start from, as it counts only once
    elif x.combine not in _IN_VECTORS or not x.out.dtype.is_floating_point:
        return f"auto sum = {out}; {plain} {adding}"
    else:
        operator, start = _IN_VECTORS[x.combine]
        if not is_masked:
            loop = f'_Pragma("omp simd reduction({operator}:sum)") {plain}'
            return f"auto sum = {out}; {loop} {adding}"
    halves = [
        f"{simd} for (int j = 0; j < {n}; j++) sums[j] = {combined('sums[j]', f'sums[j + {n}]')};"
        for n in (8, 4, 2, 1)
    ]
    return (
        f"{type} sums[{_LANES}]; {lanes} sums[j] = {start}; {masked} {body} "
        f"sums[j] = {combined('sums[j]', value)}; }} }} {' '.join(halves)} "
        f"{out} = {combined(out, 'sums[0]')};"
    )


def _loops(x: Assign, accesses: Sequence[Access]) -> list[_Loop]:
    """Return a statement's loops, outermost first. Those that lie end to end are joined."""
    dims = [dim for dim, size in enumerate(x.shape) if size != 1]
    if x.combine == "running":
        return [_Loop(x.shape[dim], dim) for dim in dims]
    arrays = [y for y in accesses if y.area]
    dims.sort(key=lambda dim: -sum(usual(y.strides[dim]) for y in arrays))
    loops: list[_Loop] = []
    for dim in dims:
        size = x.shape[dim]
        joins = loops and all(y.strides[loops[-1].dim] == y.strides[dim] * size for y in accesses)
        loops.append(_Loop(size * loops.pop().size if joins else size, dim))
    return loops


def _is_fixed(x: Access) -> bool:
    return not (x.lookups or variables_of(volume([y for y in (*x.strides, *x.offset) if y])))


def _lie_end_to_end(size: Length, dim: int, *accesses: Access) -> bool:
    """Tell whether each access goes on along a dimension from one call into the next."""
    return all(
        x.area is not None
        and x.area.role in ("own", "call")
        and _is_fixed(x)
        and (x.area.size == x.strides[dim] * size or (size == 1 and type(x.area.size) is int))
        for x in accesses
    )


def _spans_calls(x: Assign, loops: Sequence[_Loop], accesses: Sequence[Access]) -> bool:
    """Tell whether the outermost loop can run over all the calls of a tile."""
    if not loops or x.combine == "running" or variables_of(volume([y.size for y in loops[1:]])):
        return False
    if any(isinstance(y, Extent | Real) for y in parts_of(x.value)):
        return False
    size, dim = loops[0]
    return all(
        (_is_fixed(y) and not y.strides[dim])
        if y.area is None or y.area.role == "shared"
        else _lie_end_to_end(size, dim, y)
        for y in accesses
    )

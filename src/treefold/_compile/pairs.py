"""Products and attention between each call's own matrices, which torch would have to pad.

Both take `Jagged`s whose last two dimensions are the matrices, and give one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treefold._compile import build
from treefold._compile.memory import address, readable, require_first_derivative, save, saved
from treefold._ragged.arrays import Ints, bounds, ints
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.internals import Function
from treefold._tuning import counts

_MAX_SIDE = 512  # longer ones leave the cache, and torch's own kernels are then at their best


class _Layout(NamedTuple):
    """Where the matrices lie in a contiguous tensor, as the library's `Matrices` has it."""

    starts: Ints
    stack: int = 0
    down: int = 0
    across: int = 0

    @staticmethod
    def of(shapes: Shapes) -> "_Layout":
        """Return the layout of the packed form, or of the padded one if both dimensions vary."""
        is_packed = len(shapes.varying) == 1
        *stack, height, width = shape = shapes.row if is_packed else shapes.longest
        size, strides = math.prod(shape), [width, 1]
        if is_packed:
            strides[shapes.varying[0]] = size
        starts = shapes.packing.starts if is_packed else np.arange(shapes.count)
        return _Layout(starts * size, height * width * (math.prod(stack) > 1), *strides)

    def transposed(self) -> "_Layout":
        return self._replace(down=self.across, across=self.down)


def suits(out: Shapes, *operands: Jagged) -> bool:
    """Tell whether the kernels can take these operands and give a result of these shapes."""
    dtypes, stack = {x.dtype for x in operands}, out.sizes[:-2]
    return dtypes in ({torch.float32}, {torch.float64}) and all(
        min(shapes.varying, default=-2) >= -2
        and max(shapes.longest[-2:]) <= _MAX_SIDE
        and (shapes.sizes[:-2] == stack or math.prod(shapes.row[:-2]) == 1)
        for shapes in (out, *[x.shapes for x in operands])
    )


def product(out: Shapes, x: Jagged, y: Jagged) -> Jagged:
    sizes = _sizes(x.shapes, y.shapes)[:, [0, 1, 3]]  # rows, depth, width
    return _result(out, _Product.apply(_tensor(x), _tensor(y), out, _layouts(out, x, y), sizes))


def attention(
    out: Shapes, q: Jagged, k: Jagged, v: Jagged, dropout: float, causal: bool, scale: float
) -> Jagged:
    sizes = _sizes(q.shapes, v.shapes)
    starts = bounds(sizes[:, 0] * sizes[:, 2] * _heads(out))
    factors = F.dropout(q.tensor.new_ones(starts.item(-1)), dropout) if dropout else None
    layouts = [*_layouts(out, q, k, v), _Layout(starts)]
    found = _Attention.apply(*map(_tensor, (q, k, v)), factors, out, layouts, sizes, scale, causal)
    return _result(out, found)


def _heads(out: Shapes) -> int:
    return math.prod(out.row[:-2])


def _sizes(*shapes: Shapes) -> Ints:
    return np.concatenate([x.matrix()[:, -2:] for x in shapes], 1)


def _layouts(out: Shapes, *operands: Jagged) -> list[_Layout]:
    return [_Layout.of(out), *[_Layout.of(x.shapes) for x in operands]]


def _tensor(x: Jagged) -> Tensor | None:
    return readable(x.padded() if len(x.shapes.varying) > 1 else x.rows)


def _zeros(out: Shapes, like: Tensor) -> Tensor:
    is_padded = len(out.varying) > 1
    return like.new_zeros((out.count, *out.longest) if is_padded else (out.total, *out.row))


def _result(out: Shapes, x: Tensor) -> Jagged:
    return Jagged(out, padded=x, clean=out.varying) if len(out.varying) > 1 else Jagged(out, x)


def _launch(
    name: str,
    out: Shapes,
    sizes: Ints,
    tensors: Sequence[Tensor | None],
    layouts: Sequence[_Layout],
    *options: float,
) -> None:
    counts.kernel_calls += 1
    pairs = zip(tensors, layouts, strict=True)
    operands = ints([[address(x), own.starts.ctypes.data, *own[1:]] for x, own in pairs])
    sizes = np.ascontiguousarray(sizes)
    is_double = tensors[0] is not None and tensors[0].dtype is torch.float64
    amounts = out.count, _heads(out), torch.get_num_threads()
    job = ints([*amounts, is_double, sizes.ctypes.data, operands.ctypes.data])
    getattr(build.kernels(), name)(job.ctypes.data, *options)


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, *job: Any) -> Tensor:
        save(ctx, [x, y])
        out, layouts, sizes = ctx.job = job
        _launch("products", out, sizes, [result := _zeros(out, x), x, y], layouts)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_derivative(gradient)
        of_x = of_y = None
        (x, y), (out, (whole, left, right), sizes) = saved(ctx), ctx.job
        gradient = readable(gradient)
        if gradient is not None and ctx.needs_input_grad[0]:
            tensors = [of_x := torch.zeros_like(x), gradient, y]
            layouts = [left, whole, right.transposed()]
            _launch("products", out, sizes[:, [0, 2, 1]], tensors, layouts)
        if gradient is not None and ctx.needs_input_grad[1]:
            tensors = [of_y := torch.zeros_like(y), x, gradient]
            layouts = [right, left.transposed(), whole]
            _launch("products", out, sizes[:, [1, 0, 2]], tensors, layouts)
        return of_x, of_y, None, None, None


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, factors: Tensor, *job: Any) -> Tensor:
        save(ctx, [q, k, v, factors])
        out, layouts, sizes, *options = ctx.job = job
        tensors = [result := _zeros(out, q), q, k, v, factors]
        _launch("attention", out, sizes, tensors, layouts, *options, False)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_derivative(gradient)
        if gradient is None:
            return (None,) * 9
        given, (out, layouts, sizes, *options) = saved(ctx), ctx.job
        found = [torch.zeros_like(x) for x in given[:3]]
        tensors = [readable(gradient), *given, *found]
        _launch("attention", out, sizes, tensors, [*layouts, *layouts[1:4]], *options, True)
        return *found, *[None] * 6

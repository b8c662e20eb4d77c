"""Convolutions and pools, with TensorFlow's layouts. `SAME` pads more at the end, if it must."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import fixed_integers, integers, operand, operands
from treefold.graph._core.dims import (
    Dims,
    Size,
    compatible,
    merge,
    product,
    show,
    size_at,
    with_rank,
)
from treefold.graph._core.dtypes import FLOATS, NUMBERS
from treefold.graph._core.tensor import Tensor, TensorLike
from treefold.graph._ops.declarations import About, docstring, named

Sizes = Sequence[Size]
Steps = int | Sequence[int]
"""One number for all axes of a window, or one for each."""


def is_channels_first(data_format: str | None) -> bool:
    if data_format in ("NCW", "NCHW", "channels_first"):
        return True
    if data_format not in (None, "NWC", "NHWC", "channels_last"):
        raise ValueError(f"data_format must be like 'NHWC' or 'NCHW', not {data_format!r}")
    return False


class _Window(NamedTuple):
    strides: list[int]
    dilations: list[int]
    is_same: bool
    channels_first: bool

    @classmethod
    def of(cls, rank: int, strides: Any, padding: str, data_format: Any, rates: Any = 1) -> Any:
        if padding not in ("SAME", "VALID"):
            raise ValueError(f"padding must be 'SAME' or 'VALID', not {padding!r}")
        first = is_channels_first(data_format)
        steps = [_spatial(1 if x is None else x, rank, first) for x in (strides, rates)]
        return cls(steps[0], steps[1], padding == "SAME", first)

    def split(self, dims: Dims) -> tuple[Size, Size, Sizes]:
        """The batch, the channels and the other sizes."""
        batch, *rest = with_rank(dims, len(self.strides) + 2)
        return (batch, rest[0], rest[1:]) if self.channels_first else (batch, rest[-1], rest[:-1])

    def result(self, dims: Dims, spans: Sizes, channels: Size) -> Dims:
        batch, _, sizes = self.split(dims)
        counts: list[Size] = []
        for size, span, stride, rate in zip(sizes, spans, *self[:2], strict=True):
            span = 1 if self.is_same else span and (span - 1) * rate + 1
            if size is not None and span is not None and size < span:
                raise ValueError(f"a window of {span} does not fit into shape {show(dims)}")
            counts.append(None if size is None or span is None else (size - span) // stride + 1)
        return (batch, channels, *counts) if self.channels_first else (batch, *counts, channels)

    def margins(self, sizes: Sequence[int], spans: Sequence[int]) -> list[int]:
        """What to pad, as `F.pad` takes it."""
        found: list[int] = []
        for size, span, stride, rate in zip(sizes, spans, *self[:2], strict=True):
            total = self.is_same * max((span - 1) * rate - (size - 1) % stride, 0)
            found[:0] = total // 2, total - total // 2
        return found

    def to_torch(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.channels_first else x.movedim(-1, 1)

    def from_torch(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.channels_first else x.movedim(1, -1)


def _spatial(value: Any, rank: int, channels_first: bool) -> list[int]:
    """A number for each axis of the picture. `value` may also cover the batch and channels."""
    numbers = fixed_integers(value)
    if len(numbers) == rank + 2:
        batch, channels = numbers.pop(0), numbers.pop(0 if channels_first else -1)
        if batch != 1 or channels != 1:
            raise ValueError(f"windows and strides must be 1 for the batch and channels: {value}")
    if len(numbers) not in (1, rank) or min(numbers) < 1:
        raise ValueError(f"expected 1, {rank} or {rank + 2} positive numbers, not {value}")
    return numbers * (rank // len(numbers))


def _as_weight(filter: torch.Tensor) -> torch.Tensor:
    # With one channel, torch mistakes the permuted strides for another layout, and its gradient
    # raises. `contiguous` would leave the strides of such an axis as they are.
    weight = filter.permute(-1, -2, *range(filter.dim() - 2))
    return weight.clone(memory_format=torch.contiguous_format)


def _convolve(
    window: _Window, x: torch.Tensor, filter: torch.Tensor, groups: int = 1
) -> torch.Tensor:
    x, convolve = window.to_torch(x), F.conv1d if filter.dim() == 3 else F.conv2d
    margins = window.margins(x.shape[2:], filter.shape[:-2])
    if margins[::2] != margins[1::2]:
        x, margins = F.pad(x, margins), [0, 0]
    weight = _as_weight(filter)
    y = convolve(x, weight, None, window.strides, margins[::-2], window.dilations, groups)
    return window.from_torch(y)


def _convolved(window: _Window, dims: Dims, filter: Dims) -> Dims:
    *spans, given, made = with_rank(filter, len(window.strides) + 2)
    if not compatible((window.split(dims)[1],), (given,)):
        raise ValueError(f"a filter of shape {show(filter)} does not fit shape {show(dims)}")
    return window.result(dims, spans, made)


def _convolution(kind: str, window: _Window, x: Any, filter: Any, name: str | None) -> Tensor:
    xs = operands([x, filter], FLOATS)
    return make(kind, _convolve, [window, *xs], xs[0].dtype, _convolved, name, check=True)


@builds
def conv1d(
    value: Any = None,
    filters: Any = None,
    stride: Any = None,
    padding: Any = None,
    use_cudnn_on_gpu: Any = None,
    data_format: str | None = None,
    name: str | None = None,
    input: Any = None,
    dilations: Any = None,
) -> Tensor:
    """Slide filters along a batch of sequences.

    Args:
        value: Floats, `[batch, width, in]`.
        filters: The weights, `[width, in, out]`.
        stride: The step between windows, by default 1.
        padding: "VALID" for none, or "SAME", which pads more at the end if it must.
        use_cudnn_on_gpu: Ignored.
        data_format: "NWC" (the default), or "NCW" for channels before the width.
        input: Another name for `value`.
        dilations: The step between a filter's taps, by default 1.

    Returns:
        A tensor of `[batch, windows, out]`, or with "NCW" `[batch, out, windows]`.

    Examples:
        >>> tf.nn.conv1d([[[1.0], [2.0], [3.0]]], tf.ones([2, 1, 1]), 1, "VALID").eval().tolist()
        [[[3.0], [5.0]]]
    """
    window = _Window.of(1, stride, padding, data_format, dilations)
    return _convolution("conv1d", window, input if value is None else value, filters, name)


@builds
def conv2d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    padding: Any = None,
    use_cudnn_on_gpu: Any = None,
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    """Slide filters over a batch of pictures.

    Args:
        input: Floats, `[batch, height, width, in]`.
        filter: The weights, `[height, width, in, out]`.
        strides: The steps between windows: one number, two, or one for each of the four axes.
        padding: "VALID" for none, or "SAME", which pads more at the end if it must.
        use_cudnn_on_gpu: Ignored.
        data_format: "NHWC" (the default), or "NCHW" for channels before the height.
        dilations: The steps between a filter's taps, given like `strides`. By default 1.
        filters: Another name for `filter`.

    Returns:
        Pictures with `out` channels, in the layout of `input`.

    Examples:
        >>> x, weights = tf.ones([1, 2, 2, 1]), tf.ones([2, 2, 1, 1])
        >>> tf.nn.conv2d(x, weights, 1, "SAME")[0, :, :, 0].eval().tolist()
        [[4.0, 2.0], [2.0, 1.0]]
    """
    window = _Window.of(2, strides, padding, data_format, dilations)
    return _convolution("Conv2D", window, input, filters if filter is None else filter, name)


@builds
def atrous_conv2d(
    value: TensorLike, filters: TensorLike, rate: int, padding: str, name: str | None = None
) -> Tensor:
    """Apply `conv2d` with strides of 1 and gaps between a filter's taps.

    Args:
        value: Floats, `[batch, height, width, in]`.
        filters: The weights, `[height, width, in, out]`.
        rate: The step between the taps.
        padding: "VALID" or "SAME".

    Returns:
        Pictures with `out` channels.

    Examples:
        >>> tf.nn.atrous_conv2d(tf.ones([1, 5, 5, 1]), tf.ones([2, 2, 1, 3]), 2, "VALID").shape
        TensorShape([1, 3, 3, 3])
    """
    return conv2d(value, filters, 1, padding, dilations=rate, name=name)


@builds
def depthwise_conv2d(
    input: TensorLike,
    filter: TensorLike,
    strides: Steps,
    padding: str,
    rate: Steps | None = None,
    name: str | None = None,
    data_format: str | None = None,
    dilations: Steps | None = None,
) -> Tensor:
    """Slide filters over each channel by itself.

    Args:
        input: Floats, `[batch, height, width, in]`.
        filter: The weights, `[height, width, in, multiplier]`.
        strides: The steps between windows, as in `conv2d`.
        padding: "VALID" or "SAME".
        rate: The steps between a filter's taps, by default 1.
        data_format: "NHWC" (the default), or "NCHW" for channels before the height.
        dilations: Another name for `rate`.

    Returns:
        Pictures with `multiplier` adjacent channels for each one of `input`.

    Examples:
        >>> filter = tf.ones([1, 1, 2, 2])
        >>> tf.nn.depthwise_conv2d([[[[1.0, 10.0]]]], filter, 1, "SAME").eval().tolist()
        [[[[1.0, 1.0, 10.0, 10.0]]]]
    """

    def compute(window: _Window, x: torch.Tensor, filter: torch.Tensor) -> torch.Tensor:
        return _convolve(window, x, filter.flatten(2).unsqueeze(2), groups=filter.shape[2])

    def shape(window: _Window, dims: Dims, filter: Dims) -> Dims:
        sizes = with_rank(filter, 4)
        return _convolved(window, dims, (*sizes[:3], product(sizes[2:])))

    window = _Window.of(2, strides, padding, data_format, dilations if rate is None else rate)
    xs = operands([input, filter], FLOATS)
    return make(
        "DepthwiseConv2dNative", compute, [window, *xs], xs[0].dtype, shape, name, check=True
    )


def _transposed(window: _Window, dims: Dims, filter: Dims, sizes: Any) -> Dims:
    result = with_rank(sizes and tuple(None if n == -1 else n for n in sizes), 4)
    batch, *_ = merge(dims, _convolved(window, result, filter)) or ()
    return batch, *result[1:]


def _transpose(window: _Window, x: torch.Tensor, filter: torch.Tensor, sizes: Any) -> torch.Tensor:
    wanted: Any = window.split(tuple(sizes))[2]
    y = F.conv_transpose2d(window.to_torch(x), _as_weight(filter), None, window.strides)
    left, _, top, _ = window.margins(wanted, filter.shape[:2])
    margins = -left, wanted[1] + left - y.shape[3], -top, wanted[0] + top - y.shape[2]
    return window.from_torch(F.pad(y, margins) if any(margins) else y)


@builds
def conv2d_transpose(
    value: Any = None,
    filter: Any = None,
    output_shape: Any = None,
    strides: Any = None,
    padding: str = "SAME",
    data_format: str | None = None,
    name: str | None = None,
    input: Any = None,
    filters: Any = None,
) -> Tensor:
    """The gradient of `conv2d` for an input of `output_shape`, as used to enlarge pictures.

    Args:
        value: Floats, `[batch, height, width, in]`.
        filter: The weights, `[height, width, out, in]`.
        output_shape: The four sizes of the result. The batch may be -1.
        strides: The strides of that `conv2d`.
        padding: Its padding, "SAME" or "VALID".
        data_format: "NHWC" (the default), or "NCHW" for channels before the height.
        input: Another name for `value`.
        filters: Another name for `filter`.

    Returns:
        A tensor of `output_shape`.

    Examples:
        >>> y = tf.nn.conv2d_transpose([[[[3.0]]]], tf.ones([2, 2, 1, 1]), [1, 2, 2, 1], 2)
        >>> y[0, :, :, 0].eval().tolist()
        [[3.0, 3.0], [3.0, 3.0]]
    """
    xs = operands(
        [input if value is None else value, filters if filter is None else filter], FLOATS
    )
    arguments = [_Window.of(2, strides, padding, data_format), *xs, integers(output_shape)]
    return make(
        "conv2d_transpose", _transpose, arguments, xs[0].dtype, _transposed, name, check=True
    )


def _largest(window: _Window, spans: list[int], x: torch.Tensor) -> torch.Tensor:
    x = window.to_torch(x)
    if any(margins := window.margins(x.shape[2:], spans)):
        x = F.pad(x, margins, value=-math.inf)
    return window.from_torch(F.max_pool2d(x, spans, window.strides))


def _average(window: _Window, spans: list[int], x: torch.Tensor) -> torch.Tensor:
    x, pool = window.to_torch(x), partial(F.avg_pool2d, kernel_size=spans, stride=window.strides)
    if not any(margins := window.margins(x.shape[2:], spans)):
        return window.from_torch(pool(x))
    return window.from_torch(
        pool(F.pad(x, margins)) / pool(F.pad(x.new_ones(x[:1, :1].shape), margins))
    )


class Pool(Protocol):
    def __call__(
        self,
        value: TensorLike,
        ksize: Steps,
        strides: Steps,
        padding: str,
        data_format: str | None = None,
        name: str | None = None,
    ) -> Tensor: ...


def _pool(title: str, kind: str, compute: Callable[..., torch.Tensor], about: About) -> Pool:
    def shape(window: _Window, spans: Sizes, dims: Dims) -> Dims:
        return window.result(dims, spans, window.split(dims)[1])

    def function(
        value: TensorLike,
        ksize: Steps,
        strides: Steps,
        padding: str,
        data_format: str | None = None,
        name: str | None = None,
    ) -> Tensor:
        x, window = operand(value, FLOATS), _Window.of(2, strides, padding, data_format)
        spans = _spatial(ksize, 2, window.channels_first)
        return make(kind, compute, [window, spans, x], x.dtype, shape, name, check=x._dims is None)

    doc = docstring(
        f"nn.{title}",
        about,
        "Pictures with one entry per window and channel, in the layout of `value`.",
        value="Floats, `[batch, height, width, channels]`.",
        ksize="The size of a window: one number, two, or one for each of the four axes.",
        strides="The steps between windows, given like `ksize`.",
        padding='"VALID" for none, or "SAME", which pads more at the end if it must.',
        data_format='"NHWC" (the default), or "NCHW" for channels before the height.',
    )
    return named(title, function, doc)


_ROW = '[[[[1.0], [2.0], [3.0]]]], [1, 2], [1, 2], "SAME"'
max_pool = _pool(
    "max_pool",
    "MaxPool",
    _largest,
    ("The largest number in each window, which is never padding.", _ROW, "[[[[2.0], [3.0]]]]"),
)
avg_pool = _pool(
    "avg_pool",
    "AvgPool",
    _average,
    ("The mean of each window, without its padding.", _ROW, "[[[[1.5], [3.0]]]]"),
)


@builds
def bias_add(
    value: Any, bias: Any, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Add a vector along the channels.

    Args:
        value: A tensor of numbers.
        bias: A number for each channel, in the same dtype.
        data_format: "NHWC" (the default) if the channels are the last axis, "NCHW" if axis 1.

    Returns:
        A tensor of the shape of `value`.

    Examples:
        >>> tf.nn.bias_add([[1, 2], [3, 4]], [10, 20]).eval().tolist()
        [[11, 22], [13, 24]]
    """
    xs, first = operands([value, bias], NUMBERS), is_channels_first(data_format)

    def compute(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return x + (bias.view(-1, *[1] * (x.dim() - 2)) if first else bias)

    def shape(dims: Dims, bias: Dims) -> Dims:
        merge((size_at(dims, 1 if first else -1),), bias)
        return dims

    return make("BiasAdd", compute, xs, xs[0].dtype, shape, name, check=True)

"""Operations that rearrange, join and split tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from treefold.graph._core.build import builds, checked, fold, infer, make, static
from treefold.graph._core.convert import (
    axis_of,
    constant,
    convert,
    fixed_integers,
    integers,
    operands,
)
from treefold.graph._core.dims import (
    Dims,
    Size,
    from_sizes,
    insert,
    is_known,
    merge,
    position,
    product,
    replace,
    show,
    size_at,
    total,
    with_rank,
)
from treefold.graph._core.dtypes import INDICES, int32
from treefold.graph._core.tensor import Operand, Operation, Plain, Tensor
from treefold.graph._ops.reductions import either, index_dtype

Sizes = Sequence[Size] | None


@builds
def shape(input: Any, name: str | None = None, out_type: Any = int32) -> Tensor:
    """The sizes of a tensor's axes, as they are in the run.

    If they are all known at build, the result is a constant, and the tensor is not computed.

    Args:
        input: A tensor.
        out_type: `int32` or `int64`.

    Returns:
        A vector with one size per axis.

    Examples:
        >>> tf.shape([[1, 2, 3], [4, 5, 6]]).eval().tolist()
        [2, 3]
    """
    x, dtype = convert(input), index_dtype(out_type)
    if is_known(x._dims):
        return constant(x._dims, dtype, name=name or "Shape")
    sizes = make(
        "Shape",
        lambda x: torch.tensor(x.shape, dtype=dtype._torch),
        [x],
        dtype,
        (x.shape.ndims,),
        name,
    )
    sizes._hint = None if x._dims is None else list(x._dims)
    return sizes


@builds
def size(input: Any, name: str | None = None, out_type: Any = int32) -> Tensor:
    """The number of entries in a tensor.

    Args:
        input: A tensor.
        out_type: `int32` or `int64`.

    Returns:
        A scalar.

    Examples:
        >>> tf.size([[1, 2, 3], [4, 5, 6]]).eval().tolist()
        6
    """
    x, dtype = convert(input), index_dtype(out_type)
    if is_known(x._dims):
        return constant(product(x._dims), dtype, name=name or "Size")
    return make("Size", torch.numel, [x], dtype, (), name)


@builds
def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    """Give a tensor another shape, keeping the order of its entries.

    Args:
        tensor: A tensor.
        shape: The new sizes. One may be -1, for whatever is left.

    Returns:
        The same entries in that shape.

    Examples:
        >>> tf.reshape([1, 2, 3, 4], [2, -1]).eval().tolist()
        [[1, 2], [3, 4]]
    """
    x = convert(tensor)
    return make("Reshape", torch.reshape, [x, integers(shape)], x.dtype, _reshaped, name)


def _reshaped(dims: Dims, sizes: Sizes) -> Dims:
    if sizes is None:
        return None
    count, given, rest = product(dims), product(n for n in sizes if n != -1), None
    fits = sizes.count(-1) < 2
    if count is not None and given is not None:
        rest = count // given if given else None
        fits &= count == given * (rest or 0 if -1 in sizes else 1)
    if not fits:
        raise ValueError(f"shape {show(dims)} cannot become {show(tuple(sizes))}")
    return from_sizes(rest if n == -1 else n for n in sizes)


@builds
def transpose(a: Any, perm: Any = None, name: str | None = None) -> Tensor:
    """Reorder the axes of a tensor.

    Args:
        a: A tensor.
        perm: For each axis of the result, its axis in `a`. Without it, all axes are reversed.

    Returns:
        A tensor of the same rank.

    Examples:
        >>> tf.transpose([[1, 2, 3], [4, 5, 6]]).eval().tolist()
        [[1, 4], [2, 5], [3, 6]]
    """
    x = convert(a)
    if perm is not None:
        return make("Transpose", torch.permute, [x, integers(perm)], x.dtype, _permuted, name)
    dims = x._dims and x._dims[::-1]
    return make("Transpose", lambda x: x.permute([*range(x.dim())][::-1]), [x], x.dtype, dims, name)


def _permuted(dims: Dims, order: Sizes) -> Dims:
    if order is None:
        return dims and (None,) * len(dims)
    dims = with_rank(dims, len(order))
    known = [position(axis, len(order)) for axis in order if axis is not None]
    if len(set(known)) < len(known):
        raise ValueError(f"{order} names an axis twice")
    return tuple(None if axis is None else dims[axis] for axis in order)


@builds
def expand_dims(input: Any, axis: Any = None, name: str | None = None, dim: Any = None) -> Tensor:
    """Insert an axis of size 1.

    Args:
        input: A tensor.
        axis: Its place in the result. A negative one counts from the end.
        dim: An older name for `axis`.

    Returns:
        A tensor with one more axis.

    Examples:
        >>> tf.expand_dims([1, 2], -1).eval().tolist()
        [[1], [2]]
    """
    axis = either(axis, dim)
    x, rule = convert(input), lambda dims, axis: insert(dims, axis, 1)
    return make("ExpandDims", torch.unsqueeze, [x, axis_of(axis)], x.dtype, rule, name)


@builds
def squeeze(
    input: Any, axis: Any = None, name: str | None = None, squeeze_dims: Any = None
) -> Tensor:
    """Remove axes of size 1.

    Args:
        input: A tensor.
        axis: The axis or axes to remove. By default, all of size 1.
        squeeze_dims: An older name for `axis`.

    Returns:
        The same entries, without those axes.

    Examples:
        >>> tf.squeeze([[1], [2]]).eval().tolist()
        [1, 2]
    """
    axis = either(axis, squeeze_dims)
    x, axes = convert(input), [] if axis is None else fixed_integers(axis)
    if axes:
        return make("Squeeze", torch.squeeze, [x, axes], x.dtype, _squeezed, name, check=True)
    dims = None if x._dims is None or None in x._dims else tuple(n for n in x._dims if n != 1)
    return make("Squeeze", torch.squeeze, [x], x.dtype, dims, name)


def _squeezed(dims: Dims, axes: list[int]) -> Dims:
    if dims is None:
        return None
    gone = {position(axis, len(dims)) for axis in axes}
    if any(dims[axis] not in (1, None) for axis in gone):
        raise ValueError(f"axes {axes} of shape {show(dims)} must have size 1")
    return tuple(n for axis, n in enumerate(dims) if axis not in gone)


@builds
def tile(input: Any, multiples: Any, name: str | None = None) -> Tensor:
    """Repeat a whole tensor along its axes.

    Args:
        input: A tensor.
        multiples: The number of copies, one for each axis.

    Returns:
        A tensor whose sizes are multiplied by `multiples`.

    Examples:
        >>> tf.tile([[1, 2]], [2, 2]).eval().tolist()
        [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    x = convert(input)
    return make("Tile", torch.tile, [x, integers(multiples)], x.dtype, _tiled, name, check=True)


def _tiled(dims: Dims, multiples: Sizes) -> Dims:
    if (counts := from_sizes(multiples)) is None:
        return dims and (None,) * len(dims)
    pairs = zip(with_rank(dims, len(counts)), counts, strict=True)
    return tuple(0 if 0 in pair else product(pair) for pair in pairs)


@builds
def concat(values: Any, axis: int, name: str | None = None) -> Tensor:
    """Join tensors along an axis that they already have.

    Args:
        values: Tensors of one dtype, whose other sizes agree.
        axis: The axis to join along.

    Returns:
        A tensor of the same rank.

    Examples:
        >>> tf.concat([[[1], [2]], [[3], [4]]], 1).eval().tolist()
        [[1, 3], [2, 4]]
    """
    xs = operands([values] if isinstance(values, Operand) else values)
    if not xs:
        raise ValueError("concat needs at least one tensor")
    joined = make(
        "Concat",
        lambda axis, *xs: torch.cat(xs, axis),
        [axis_of(axis), *xs],
        xs[0].dtype,
        _joined,
        name,
        check=any(x._dims is None for x in xs),
    )
    if joined.dtype in INDICES and joined.shape.ndims == 1 and joined.shape.is_fully_defined():
        joined._hint = [n for x in xs for n in static(Plain(x))]
    return joined


def _joined(axis: int, *shapes: Dims) -> Dims:
    others = merge(*[replace(dims, axis, (None,)) for dims in shapes])
    return replace(others, axis, (total(size_at(dims, axis) for dims in shapes),))


def _pieces(
    kind: str,
    compute: Callable[..., Any],
    arguments: list[Any],
    rule: Callable[..., list[Dims]],
    name: str | None,
) -> list[Tensor]:
    results = [(arguments[0].dtype, dims) for dims in infer(kind, rule, arguments)]
    return fold(Operation(kind, name, compute, arguments, results, many=True))


@builds
def split(
    value: Any, num_or_size_splits: Any, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """Cut a tensor into pieces along an axis.

    Args:
        value: A tensor.
        num_or_size_splits: The number of equal pieces, or a list of sizes, of which one may be -1.
        axis: The axis to cut.

    Returns:
        A list of tensors, each of the rank of `value`.

    Examples:
        >>> [x.eval().tolist() for x in tf.split([1, 2, 3], [1, -1])]
        [[1], [2, 3]]
    """
    is_count = (
        not isinstance(num_or_size_splits, Sequence)
        and getattr(num_or_size_splits, "shape", ()) == ()
    )
    parts = axis_of(num_or_size_splits) if is_count else integers(num_or_size_splits)

    def compute(x: torch.Tensor, parts: Any, axis: int) -> Any:
        sizes: Any = _piece_sizes(x.shape[axis], parts)
        return x.split_with_sizes(sizes, axis)

    def shapes(dims: Dims, parts: Any, axis: int) -> list[Dims]:
        return [replace(dims, axis, (n,)) for n in _piece_sizes(size_at(dims, axis), parts)]

    return _pieces("Split", compute, [convert(value), parts, axis_of(axis)], shapes, name)


def _piece_sizes(whole: Size, parts: int | Sizes) -> Sequence[Size]:
    if parts is None:
        raise ValueError("the number of pieces must be known at build")
    if isinstance(parts, int):
        if parts < 1 or (whole or 0) % parts:
            raise ValueError(f"size {whole} cannot be split into {parts} equal pieces")
        return [whole and whole // parts] * parts
    given = total(n for n in parts if n != -1)
    rest = None if whole is None or given is None else whole - given
    if parts.count(-1) > 1 or (rest and -1 not in parts):
        raise ValueError(f"size {whole} cannot be split into {parts}")
    return from_sizes(rest if n == -1 else n for n in parts) or ()


@builds
def unstack(
    value: Any, num: int | None = None, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """Take a tensor apart into its slices along an axis.

    Args:
        value: A tensor.
        num: The size of the axis. Needed if that is unknown at build.
        axis: The axis to remove.

    Returns:
        A list of tensors, each with one axis fewer.

    Examples:
        >>> [x.eval().tolist() for x in tf.unstack([[1, 2], [3, 4]], axis=1)]
        [[1, 3], [2, 4]]
    """

    def shapes(dims: Dims, axis: int) -> list[Dims]:
        (count,) = merge((size_at(dims, axis),), (num,)) or ()
        if count is None:
            raise ValueError(f"axis {axis} of shape {show(dims)} has an unknown size; give num=")
        return [replace(dims, axis, ())] * count

    arguments = [convert(value), axis_of(axis)]
    return _pieces("Unstack", checked(torch.unbind, shapes, arguments), arguments, shapes, name)

"""Operations that take parts of a tensor."""

import builtins
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from treefold.graph._core.build import builds, infer, make
from treefold.graph._core.convert import axis_of, convert, indices_of, integer, integers, operand
from treefold.graph._core.dims import Dims, Size, merge, position, replace, show, with_rank
from treefold.graph._core.dtypes import ONLY_COMPARED, boolean, string
from treefold.graph._core.tensor import OPERATORS, RUN, Operation, Plain, Tensor
from treefold.graph._runtime.run import Run

if TYPE_CHECKING:
    from treefold.graph._runtime.code import Code

_UNKNOWN = object()


@builds
def getitem(tensor: Any, key: Any) -> Tensor:
    """NumPy's basic indexing, in which a scalar tensor may stand for an integer."""
    x = convert(tensor)
    parts = [_index_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    if parts.count(...) > 1:
        raise ValueError("an index can hold only one ellipsis")
    given = [n for part in parts for n in _numbers(part) if isinstance(n, Plain)]
    steps = [part.step for part in parts if isinstance(part, builtins.slice)]
    if 0 in steps:
        raise ValueError("a slice's step cannot be zero")
    forward = all(step is None or (isinstance(step, int) and step > 0) for step in steps)

    def compute(x: torch.Tensor, *numbers: int) -> torch.Tensor:
        index = _filled_in(parts, iter(numbers)) if numbers else parts
        return x[tuple(index)] if forward else _index_backward(x, index)

    def shape(dims: Dims, *numbers: Size) -> Dims:
        return _indexed(dims, _filled_in(parts, (_UNKNOWN if n is None else n for n in numbers)))

    result = make("StridedSlice", compute, [x, *given], x.dtype, shape)
    if isinstance(x._hint, list) and not given and len(parts) == 1 and parts[0] not in (None, ...):
        whole = isinstance(parts[0], builtins.slice) or None not in x._hint
        result._hint = x._hint[parts[0]] if whole else None
    return result


OPERATORS["getitem"] = getitem


def _index_part(part: Any) -> Any:
    if isinstance(part, builtins.slice):
        return builtins.slice(*[None if n is None else _index_part(n) for n in _numbers(part)])
    try:
        return part if part is None or part is ... else integer(part)
    except TypeError:
        raise TypeError(
            f"an index holds integers, slices, ... and None, not {part!r:.60}. "
            "For arrays, use tf.gather or tf.boolean_mask."
        ) from None


def _numbers(part: Any) -> list[Any]:
    return [part.start, part.stop, part.step] if isinstance(part, builtins.slice) else [part]


def _filled_in(parts: Sequence[Any], numbers: Iterator[Any]) -> list[Any]:
    return [
        builtins.slice(*_filled_in(_numbers(part), numbers))
        if isinstance(part, builtins.slice)
        else next(numbers)
        if isinstance(part, Plain)
        else part
        for part in parts
    ]


def _by_axis(index: list[Any], rank: int) -> Iterator[tuple[Any, int]]:
    """Each part with the axis it applies to, with slices for the axes that are left out."""
    missing = rank - sum(part is not None and part is not ... for part in index)
    if missing < 0:
        raise ValueError(f"there are too many indices for rank {rank}")
    axis = 0
    for given in index if ... in index else [*index, ...]:
        for part in [builtins.slice(None)] * missing if given is ... else [given]:
            yield part, axis
            axis += part is not None


def _indexed(dims: Dims, index: list[Any]) -> Dims:
    if dims is None:
        return None
    sizes: list[Size] = []
    for part, axis in _by_axis(index, len(dims)):
        if part is None:
            sizes.append(1)
        elif (size := dims[axis]) is None or _UNKNOWN in _numbers(part):
            sizes += [None] * isinstance(part, builtins.slice)
        elif isinstance(part, builtins.slice):
            sizes.append(len(range(size)[part]))
        elif not -size <= part < size:
            raise ValueError(f"index {part} is out of range for axis {axis} of shape {show(dims)}")
    return tuple(sizes)


def _index_backward(x: torch.Tensor, index: list[Any]) -> torch.Tensor:
    """Torch has no negative steps, so such an axis is flipped and then walked forward."""
    forward = []
    for part, axis in _by_axis(index, x.dim()):
        if isinstance(part, builtins.slice) and (part.step or 1) < 0:
            start, stop, step = part.indices(size := x.shape[axis])
            x, part = x.flip(axis), builtins.slice(size - 1 - start, size - 1 - stop, -step)
        forward.append(part)
    return x[tuple(forward)]


@builds
def slice(input_: Any, begin: Any, size: Any, name: str | None = None) -> Tensor:
    """Cut a block out of a tensor.

    Args:
        input_: A tensor.
        begin: The first index on each axis.
        size: The length on each axis, where -1 means to the end.

    Returns:
        A tensor of the same rank.

    Examples:
        >>> tf.slice([[1, 2, 3], [4, 5, 6]], [0, 1], [1, -1]).eval().tolist()
        [[2, 3]]
    """

    def compute(x: torch.Tensor, begin: list[int], size: list[int]) -> torch.Tensor:
        stops = [None if n == -1 else start + n for start, n in zip(begin, size, strict=True)]
        return x[tuple(map(builtins.slice, begin, stops))]

    x = convert(input_)
    arguments = [x, integers(begin), integers(size)]
    return make("Slice", compute, arguments, x.dtype, _sliced, name, check=True)


def _sliced(dims: Dims, begin: Any, size: Any) -> Dims:
    if not (known := [part for part in (dims, begin, size) if part is not None]):
        return None
    sizes = []
    columns = [with_rank(part and tuple(part), len(known[0])) for part in (dims, begin, size)]
    for whole, start, n in zip(*columns, strict=True):
        n = n if n != -1 else None if whole is None or start is None else whole - start
        if min(start or 0, n or 0) < 0 or (whole is not None and (start or 0) + (n or 0) > whole):
            raise ValueError(f"sizes {size} from {begin} do not fit in shape {show(dims)}")
        sizes.append(n)
    return tuple(sizes)


class Lookup(Operation):
    """A gather of rows, whose gradient can stay sparse."""

    def _emit(self, code: "Code") -> None:
        if self in code.needed.lookups:
            code.assign(self.outputs, code.call(self._note, RUN, *self.inputs), many=False)
        else:
            super()._emit(code)

    def _note(self, run: Run, params: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        rows = _gather(params, indices, 0)
        run.lookups.append((self, indices, rows))
        return rows


@builds
def gather(params: Any, indices: Any, *, axis: int = 0, name: str | None = None) -> Tensor:
    """Take slices along an axis, by their indices.

    Args:
        params: The tensor to take from.
        indices: Integers of any shape, which must not be negative.
        axis: The axis that they index.

    Returns:
        A tensor in which the shape of `indices` replaces that axis.

    Examples:
        >>> tf.gather([10, 20, 30], [2, 0, 2]).eval().tolist()
        [30, 10, 30]
    """
    x, axis = convert(params), axis_of(axis)
    if x.dtype is string:
        raise TypeError(f"Gather: {ONLY_COMPARED}")
    axis = position(axis, len(x._dims)) if x._dims else axis
    arguments = [x, indices_of(indices), axis]
    dims = infer("Gather", lambda dims, ids, axis: replace(dims, axis, ids), arguments)
    kind = Lookup if axis == 0 else Operation
    return kind("Gather", name, _gather, arguments, [(x.dtype, dims)]).outputs[0]


def _gather(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    axis = position(axis, x.dim())
    try:
        if axis == 0 and x.dim() == 2:
            return F.embedding(indices, x)
        found = x.index_select(axis, indices.flatten())
    except (IndexError, RuntimeError):
        outside = indices[(indices < 0) | (indices >= x.shape[axis])]
        if not len(outside):
            raise
        raise IndexError(f"index {outside[0]} is not in [0, {x.shape[axis]})") from None
    return found.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@builds
def boolean_mask(
    tensor: Any, mask: Any, name: str | int | None = "boolean_mask", axis: int | None = None
) -> Tensor:
    """Keep the entries or slices at which a mask is true.

    Args:
        tensor: A tensor.
        mask: A `bool` tensor, not a scalar, that matches the axes of `tensor` from `axis` on.
        name: The operation's name. An integer here is taken as `axis`.
        axis: The first axis that the mask covers, by default 0.

    Returns:
        A tensor in which the mask's axes collapse into one.

    Examples:
        >>> tf.boolean_mask([[1, 2], [3, 4], [5, 6]], [True, False, True]).eval().tolist()
        [[1, 2], [5, 6]]
    """
    if isinstance(name, int):
        name, axis = None, name
    x = convert(tensor)

    def compute(x: torch.Tensor, mask: torch.Tensor, axis: int) -> torch.Tensor:
        index: Any = *[builtins.slice(None)] * position(axis, x.dim()), mask
        return x[index]

    arguments = [x, operand(mask, [boolean]), axis_of(0 if axis is None else axis)]
    return make("boolean_mask", compute, arguments, x.dtype, _masked, name, check=True)


def _masked(dims: Dims, mask: Dims, axis: int) -> Dims:
    if mask == ():
        raise ValueError("the mask cannot be a scalar")
    if dims is None or mask is None:
        return None
    axis = position(axis, len(dims))
    merge(dims[axis : axis + len(mask)], mask)
    return (*dims[:axis], None, *dims[axis + len(mask) :])

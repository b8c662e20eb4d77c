"""Products over any axes."""

from numbers import Integral
from typing import Any

import torch

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import fixed_integers, operands
from treefold.graph._core.dims import Dims, Size, broadcast, merge, position, size_at, with_rank
from treefold.graph._core.dtypes import NUMBERS
from treefold.graph._core.tensor import Tensor


@builds
def tensordot(a: Any, b: Any, axes: Any, name: str | None = None) -> Tensor:
    """Sum the products of two tensors over pairs of axes.

    Args:
        a: A tensor of numbers.
        b: A tensor of the same dtype.
        axes: A count, to pair the last axes of `a` with the first of `b`, or a list for each.

    Returns:
        A tensor with the remaining axes of `a`, then those of `b`.

    Examples:
        >>> tf.tensordot([[1, 2], [3, 4]], [1, 10], 1).eval().tolist()
        [21, 43]
    """
    if isinstance(axes, Integral):
        axes = [*range(-int(axes), 0)], [*range(int(axes))]
    xs, pair = operands([a, b], NUMBERS), [fixed_integers(x) for x in axes]
    return make("Tensordot", torch.tensordot, [*xs, pair], xs[0].dtype, _dotted, name, check=True)


def _dotted(a: Dims, b: Dims, axes: list[list[int]]) -> Dims:
    merge(*[tuple(size_at(dims, x) for x in own) for dims, own in zip((a, b), axes, strict=True)])
    if a is None or b is None:
        return None
    gone = [{position(x, len(dims)) for x in own} for dims, own in zip((a, b), axes, strict=True)]
    return tuple(n for i, dims in enumerate((a, b)) for x, n in enumerate(dims) if x not in gone[i])


@builds
def einsum(equation: str, *inputs: Any, name: str | None = None) -> Tensor:
    """Sum products over axes that are named by letters, as NumPy's `einsum` does.

    Args:
        equation: The letters of each input, and optionally `->` and those of the result.
        *inputs: Tensors of numbers, of one dtype.

    Returns:
        The products, summed over the letters that the result lacks.

    Examples:
        >>> tf.einsum("ij,j->i", [[1, 2], [3, 4]], [1, 10]).eval().tolist()
        [21, 43]
    """
    xs, equation = operands(inputs, NUMBERS), "".join(equation.split())
    return make("einsum", torch.einsum, [equation, *xs], xs[0].dtype, _summed, name, check=True)


def _summed(equation: str, *shapes: Dims) -> Dims:
    given, arrow, result = equation.replace("...", ".").partition("->")
    if len(terms := given.split(",")) != len(shapes):
        raise ValueError(f"{equation!r} does not take {len(shapes)} tensors")
    sizes: dict[str, Any] = {".": ()}
    for term, dims in zip(terms, shapes, strict=True):
        start, letters = term.find("."), term.replace(".", "")
        if start >= 0:
            stop = start + len(dims or ()) - len(letters)
            sizes["."] = broadcast(sizes["."], dims and dims[start:stop])
            dims = dims and dims[:start] + dims[stop:]
        for letter, size in zip(letters, with_rank(dims, len(letters)), strict=True):
            sizes[letter] = merge(sizes.get(letter), (size,))
    if not arrow:
        result = "." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    if unknown := set(result) - sizes.keys():
        raise ValueError(f"{equation!r} has {min(unknown)!r} only in its result")
    parts: list[tuple[Size, ...] | None] = [sizes[letter] for letter in result]
    return None if None in parts else tuple(size for part in parts for size in part or ())

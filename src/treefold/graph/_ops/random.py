"""Random operations. Each draws once per run, or per iteration of its loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from treefold.graph._core.build import builds, make, static
from treefold.graph._core.convert import convert, integer, integers, operand, operands
from treefold.graph._core.dims import Dims, broadcast, from_sizes, with_rank
from treefold.graph._core.dtypes import FLOATS, INDICES, DType, as_dtype, float32, int64
from treefold.graph._core.graph import get_default_graph
from treefold.graph._core.tensor import RUN, Operand, Plain, Tensor, TensorLike
from treefold.graph._ops.declarations import About, docstring, named
from treefold.graph._ops.reductions import index_dtype
from treefold.graph._runtime.run import Run, Seed


def set_random_seed(seed: int | None) -> None:
    """Make every new session replay the same draws for the operations that are built from now.

    Args:
        seed: The default graph's seed, or `None` to remove it.

    Examples:
        >>> tf.set_random_seed(1)
        >>> x = tf.random_normal([])
        >>> tf.Session().run(x).item() == tf.Session().run(x).item()
        True
    """
    get_default_graph()._seed = seed


def draw(
    kind: str,
    sample: Callable[..., torch.Tensor],
    arguments: list[Any],
    dtype: DType,
    dims: Dims,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    graph, number = get_default_graph(), None
    if graph._seed is not None or seed is not None:
        parts = graph._seed or 0, len(graph._operations) if seed is None else seed, seed is None
        number = int(
            np.random.SeedSequence([n % 2**64 for n in map(int, parts)]).generate_state(1)[0]
        )

    def compute(run: Run, seed: Seed, *values: Any) -> torch.Tensor:
        return sample(run.generator(seed), *values)

    return make(kind, compute, [RUN, Seed(number), *arguments], dtype, dims, name)


def _scaled(
    kind: str, fill: Callable[..., Any], shape: Any, numbers: list[Any], dtype: Any, *rest: Any
) -> Tensor:
    """Floats that are drawn into an empty tensor, and moved by two numbers."""
    dtype, sizes = as_dtype(dtype), integers(shape)
    if not dtype.is_floating:
        raise TypeError(f"{kind} cannot draw numbers of dtype {dtype.name}")
    a, b = operands([convert(x, dtype) for x in numbers], [dtype])
    dims = broadcast(broadcast(from_sizes(static(sizes)), a._dims), b._dims)

    def compute(generator: Any, sizes: list[int], a: torch.Tensor, b: torch.Tensor) -> Any:
        return fill(a.new_empty(sizes), a, b, generator)

    return draw(kind, compute, [sizes, a, b], dtype, dims, *rest)


def _uniform(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor, generator: Any) -> Any:
    return x.uniform_(generator=generator) * (high - low) + low


def _normal(x: torch.Tensor, mean: torch.Tensor, stddev: torch.Tensor, generator: Any) -> Any:
    return x.normal_(generator=generator) * stddev + mean


def _truncated(x: torch.Tensor, mean: torch.Tensor, stddev: torch.Tensor, generator: Any) -> Any:
    return torch.nn.init.trunc_normal_(x, generator=generator) * stddev + mean


@builds
def random_uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = float32,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """Draw numbers evenly from `[minval, maxval)`, anew in each run.

    Args:
        shape: The sizes of the result.
        minval: The lower bound.
        maxval: The upper bound. For floats it is 1 by default.
        dtype: A float dtype, `int32` or `int64`.
        seed: With a seed, every new session replays the same draws.

    Returns:
        A tensor of `shape`.

    Raises:
        ValueError: If integers are asked for without `maxval`.

    Examples:
        >>> sorted(set(tf.random_uniform([1000], 2, 5, tf.int32).eval().tolist()))
        [2, 3, 4]
    """
    dtype = as_dtype(dtype)
    if dtype not in INDICES:
        bounds = [minval, 1 if maxval is None else maxval]
        return _scaled("random_uniform", _uniform, shape, bounds, dtype, seed, name)
    if maxval is None:
        raise ValueError("random integers need a maxval")

    def compute(generator: Any, low: int, high: int, sizes: list[int]) -> torch.Tensor:
        return torch.randint(low, high, sizes, generator=generator, dtype=dtype._torch)

    arguments = [integer(minval), integer(maxval), sizes := integers(shape)]
    return draw("random_uniform", compute, arguments, dtype, from_sizes(static(sizes)), seed, name)


def _gaussian(kind: str, fill: Callable[..., torch.Tensor], about: About) -> Callable[..., Tensor]:
    def function(
        shape: TensorLike,
        mean: TensorLike = 0.0,
        stddev: TensorLike = 1.0,
        dtype: Any = float32,
        seed: int | None = None,
        name: str | None = None,
    ) -> Tensor:
        return _scaled(kind, fill, shape, [mean, stddev], dtype, seed, name)

    doc = docstring(
        kind,
        about,
        "A tensor of `shape`, which is drawn anew in each run.",
        shape="The sizes of the result.",
        mean="The centre of the distribution.",
        stddev="Its standard deviation, before any tails are cut off.",
        dtype="A float dtype.",
        seed="With a seed, every new session replays the same draws.",
    )
    return named(kind, function, doc)


_EXAMPLE = "[2], mean=5.0, stddev=0.0", "[5.0, 5.0]"
random_normal = _gaussian("random_normal", _normal, ("Draw normal numbers.", *_EXAMPLE))
truncated_normal = _gaussian(
    "truncated_normal",
    _truncated,
    ("Draw normal numbers that lie within two `stddev` of the mean.", *_EXAMPLE),
)


@builds
def multinomial(
    logits: Any,
    num_samples: Any,
    seed: int | None = None,
    name: str | None = None,
    output_dtype: Any = None,
) -> Tensor:
    """Draw classes with replacement, anew in each run.

    Args:
        logits: Unnormalised log-probabilities, `[batch, classes]`.
        num_samples: The number of draws for each row.
        seed: With a seed, every new session replays the same draws.
        output_dtype: `int32`, or by default `int64`.

    Returns:
        Class numbers, `[batch, num_samples]`.

    Examples:
        >>> tf.multinomial([[-np.inf, 0.0]], 3).eval().tolist()
        [[1, 1, 1]]
    """
    x, count = operand(logits, FLOATS), integer(num_samples)
    dtype = int64 if output_dtype is None else index_dtype(output_dtype)

    def compute(generator: Any, x: torch.Tensor, count: int) -> torch.Tensor:
        rows, _ = with_rank(x.shape, 2)
        if not (rows and count):
            return x.new_empty((len(x), count), dtype=dtype._torch)
        return x.detach().softmax(1).multinomial(count, True, generator=generator).to(dtype._torch)

    dims = from_sizes([with_rank(x._dims, 2)[0], static(count)])
    return draw("multinomial", compute, [x, count], dtype, dims, seed, name)


@builds
def dropout(
    x: Any,
    keep_prob: Any = None,
    noise_shape: "TensorLike | None" = None,
    *,
    seed: int | None = None,
    rate: Any = None,
    name: str | None = None,
) -> Tensor:
    """Zero entries at random, and divide the others by the probability of being kept.

    Args:
        x: A tensor of floats.
        keep_prob: That probability, a scalar in `(0, 1]`.
        noise_shape: The shape of the draws, which broadcast to that of `x`.
        seed: With a seed, every new session replays the same draws.
        rate: `1 - keep_prob`, to give in its place.

    Returns:
        A tensor of the same shape, drawn anew in each run.

    Raises:
        ValueError: Unless exactly one of `keep_prob` and `rate` is given, or if it is out of range.

    Examples:
        >>> sorted(set(tf.nn.dropout(tf.ones([1000]), keep_prob=0.5).eval().tolist()))
        [0.0, 2.0]
    """
    if (keep_prob is None) == (rate is None):
        raise ValueError("dropout needs either keep_prob or rate")
    x, keep = operand(x, FLOATS), keep_prob if rate is None else 1 - rate
    if isinstance(keep, Operand):
        keep = Plain(operand(keep, FLOATS))
        with_rank(keep.tensor._dims, 0)
    else:
        _require_probability(keep)
    sizes = None if noise_shape is None else integers(noise_shape)
    return draw("dropout", _drop, [x, keep, sizes], x.dtype, x._dims, seed, name)


def _require_probability(keep: float) -> None:
    if not 0 < keep <= 1:
        raise ValueError(f"the probability to keep must be in (0, 1], not {keep}")


def _drop(
    generator: Any, x: torch.Tensor, keep: float, sizes: list[int] | None = None
) -> torch.Tensor:
    _require_probability(keep)
    if keep == 1:
        return x
    draws = torch.empty_like(x) if sizes is None else x.new_empty(sizes)
    return x * draws.bernoulli_(keep, generator=generator).expand_as(x) / keep

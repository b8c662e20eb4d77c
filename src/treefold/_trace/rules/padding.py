"""Keep NaN and infinity where a loop has them.

Padding is harmless only while it is finite, and zero times a call's own infinity is NaN. So on a
CPU, a rule that meets such a number leaves the calls to run one at a time. On another device a look
at the numbers would wait, so there the padding is cleared whatever it holds.
"""

import cmath
from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

from treefold._device.transfers import HOST
from treefold._ragged.jagged import Jagged
from treefold._ragged.sizes import Shapes
from treefold._torch.compare import close
from treefold._torch.internals import without_dispatch_modes, without_function_modes
from treefold._trace.graph import current_graph, emit_each, on_samples, sample_of
from treefold._trace.nodes import Unsupported, per_call
from treefold._trace.rules.table import Operand, Results
from treefold._trace.vectorise import tensors_in


def is_finite(x: Tensor) -> bool:
    """Tell whether a tensor on the CPU is finite. A tensor elsewhere is assumed to be.

    A sum is the quickest test. If it overflows, a rule only takes its slower way.
    """
    with without_function_modes(), without_dispatch_modes():  # it is no part of the computation
        if not (x.is_cpu and (x.is_floating_point() or x.is_complex())):
            return True
        total = x.detach().sum(dtype=torch.promote_types(x.dtype, torch.float32))
        return cmath.isfinite(total.item())


def require_finite(*tensors: Tensor) -> None:
    if not all(map(is_finite, tensors)):
        raise Unsupported("has NaN or infinity")


class Exact:
    """The function for one call of a node that checks a formula, whose results it ignores."""

    __name__ = "exact"

    def __init__(self, op: Callable[..., Results], formula: frozenset[int]) -> None:
        self._op, self.formula = op, formula
        """The places of the values that only the formula needs."""

    def __call__(self, _: object, *args: object, **kwargs: object) -> Results:
        return self._op(*args, **kwargs)


def for_finite(apply: Callable[..., object]) -> Callable[..., object]:
    """Mark a rule whose formula equals torch's kernel only for finite numbers.

    One more node then passes the formula's results on, or else runs the operator on each call.
    """

    @wraps(apply)
    def checked(op: Callable[..., Results], *args: object, **kwargs: object) -> object:
        graph = current_graph()
        before, result = len(graph.nodes), apply(op, *args, **kwargs)
        is_formula = result is not NotImplemented and len(graph.nodes) > before + 1
        if not is_formula or graph.device != HOST:
            return result
        parts = tensors_in(result)
        exact = Exact(op, frozenset(x for node in graph.nodes[before:] for x in node.results))
        found = emit_each(exact, _if_finite, [x.shape for x in parts], parts, *args, **kwargs)
        # The trace's sample now comes from the kernel, so the formula is checked here.
        pairs = zip(sample_of(graph.current(parts)), sample_of(tensors_in(found)), strict=True)
        with on_samples(graph.autocast):
            agrees = all(close(x, y) for x, y in pairs if is_finite(x) and is_finite(y))
        if not agrees:
            graph.refuse(f"calls {graph.operator} in a way that its rule gets wrong")
        return found if isinstance(found, Tensor) else tuple(found)

    return checked


def _if_finite(
    op: object, outs: list[Shapes], results: list[Operand], *_: object, **__: object
) -> list[Jagged]:
    found = [per_call(x, outs[0].count) for x in results]
    require_finite(*[x.tensor for x in found])
    return found


def cleared(out: Shapes, padded: Tensor) -> Jagged:
    """Wrap a padded result, with its padding set to zero."""
    zeroed = padded.where(out.mask(out.varying), padded.new_zeros(()))
    return Jagged(out, padded=zeroed, clean=out.varying)


def with_padding(out: Shapes, padded: Tensor) -> Jagged:
    """Wrap a padded result whose padding was computed from the calls' own numbers."""
    if out.varying and not padded.is_cpu:
        return cleared(out, padded)
    if out.varying:
        require_finite(padded)
    return Jagged(out, padded=padded)


def without_padding(out: Shapes, padded: Tensor) -> Jagged:
    """Pack a padded result at once, since its padding may not be finite."""
    return Jagged(out, Jagged(out, padded=padded).rows)

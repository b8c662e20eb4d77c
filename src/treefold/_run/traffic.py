"""Count the memory traffic that batching adds when the examples' tensors are large.

One example's tensors may fit the processor's cache where a batch's do not, and padding adds to
them. Compiled code takes a few calls at a time, so only the nodes that run in torch count.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from treefold._ragged.sizes import Shapes
from treefold._run.tally import Tally

_CACHED = 2**17  # numbers in a step's tensor
_SMALL = 2**12  # numbers in one call's, below which a loop's calls cost more than its memory
_MOSTLY_PADDING = 4  # times a step's own numbers, which is too dear to wait for kernels

_Run = Callable[[Sequence[Any], list[object], int], None]


def _stored(x: Shapes) -> int:
    """Return the numbers in a step's tensor, which is padded if several of its sizes vary."""
    return x.padded_numel if len(x.varying) > 1 else x.numel


def _uncached(x: Shapes) -> int:
    """Return the numbers in a step's tensor if they count, and else 0."""
    numbers = _stored(x)
    return numbers if numbers > max(_CACHED, _SMALL * x.count) else 0


def _counting(
    tally: Tally,
    shapes: Sequence[Shapes],
    run: _Run,
    nodes: Sequence[Any],
    values: list[object],
    count: int,
) -> None:
    run(nodes, values, count)
    if count == 1:  # a stretch, which spares none of a loop's operators
        tally.add_operators(len(nodes), torch.is_grad_enabled())
    else:
        made = [place for node in nodes if node.fills_memory for place in node.result_shapes]
        tally.uncached += sum([_uncached(shapes[place]) for place in made])


def run_counted(
    tally: Tally,
    kernels: Callable[..., bool | None] | None,
    trace: Any,
    values: list[object],
    shapes: Sequence[Shapes],
    count: int,
    run: _Run,
) -> bool | None:
    """Offer a step to the `kernels`, and count it if it is large and they do not take it.

    A step whose kernels are on their way counts only if it is mostly padding.
    """
    if count == 1 or not ((largest := trace.largest_in(shapes)) and _uncached(largest)):
        return kernels and kernels(trace, values, shapes, count, run)
    counting = partial(_counting, tally, shapes, run)
    has_run = kernels(trace, values, shapes, count, counting) if kernels else False
    if has_run is False or (not has_run and _stored(largest) > _MOSTLY_PADDING * largest.numel):
        trace.run_nodes(counting, values, shapes, count)
        return True
    return has_run

"""Keep bad indices from a device, whose kernels assert where the CPU's raise.

A device's assert is reported by some later call, and after it the process cannot use the device.
"""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._torch.devices import HOST
from treefold._torch.internals import map_tensors, under_vmap, watching_operators

_ON_INDICES = re.compile(
    "_?(unsafe_)?(index|index_(select|add|copy|fill|put|put_impl|reduce)|gather|scatter.*|take|put"
    "|embedding|embedding_bag.*|embedding_renorm|nll_loss.*forward|.*margin_loss.*|max_unpool.*"
    "|repeat_interleave)_?"
)
_ON_FLOATS = re.compile("binary_cross_entropy|multinomial|bernoulli_?|poisson|_assert_async")


def is_late(error: BaseException) -> bool:
    """Whether this is the report of an earlier kernel's fault."""
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def tried_on_host(device: torch.device) -> AbstractContextManager[None]:
    """A slow block in which an operator that might assert runs on the host first, and so raises."""
    return nullcontext() if device.type in ("cpu", "meta") else watching_operators(_Trial())


class _Trial:
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        needs_floats = bool(_ON_FLOATS.fullmatch(name))

        def on_host(x: Tensor) -> Tensor:
            if needs_floats or not x.is_floating_point():
                return x.to(HOST, copy=True)
            return torch.empty(x.shape, dtype=x.dtype, device=HOST)  # a table may be huge

        if needs_floats or _ON_INDICES.fullmatch(name):
            tensors = [x for x in args if isinstance(x, Tensor)]
            usual = all(x.layout == torch.strided and not x.is_meta for x in tensors)
            if usual and not all(x.is_cpu for x in tensors):
                own, options = map_tensors(on_host, (args, kwargs))
                if torch.Tag.nondeterministic_seeded in op.tags:
                    options["generator"] = torch.Generator()
                op(*own, **options)
        return op(*args, **kwargs)


def _in_table(ids: Any, table: Tensor, *_: Any, **__: Any) -> tuple[Any, int, int]:
    return ids, 0, len(table)


def _in_classes(scores: Tensor, target: Any, *_: Any, **__: Any) -> tuple[Any, int, int]:
    return target, 0, scores.shape[min(scores.dim() - 1, 1)]


def _along(x: Tensor, dim: int, index: Any, *_: Any, **__: Any) -> tuple[Any, int, int]:
    return index, 0, x.shape[dim]


def _first_axis(x: Tensor, index: Any) -> tuple[Any, int, int]:
    return index, -len(x), len(x)


# From a call's arguments, its indices and their bounds.
_LOOKUPS: dict[Any, Any] = {
    **dict.fromkeys([F.embedding, F.embedding_bag], _in_table),
    **dict.fromkeys([F.cross_entropy, F.nll_loss], _in_classes),
    **dict.fromkeys([torch.index_select, Tensor.index_select, torch.gather, Tensor.gather], _along),
    **dict.fromkeys(
        [torch.embedding, torch.ops.aten.embedding.default], lambda x, ids, *_: _in_table(ids, x)
    ),
    F.one_hot: lambda ids, num_classes: (ids, 0, num_classes),
    Tensor.__getitem__: _first_axis,
}


class CheckedLookups(TorchFunctionMode):
    """A quick block in which a lookup by one of some tensors raises if it is out of range.

    Each comes with its numbers, in NumPy and in any order.
    """

    def __init__(self, known: Sequence[tuple[Tensor, Any]]) -> None:
        self._known = {(x.data_ptr(), x.numel()): numbers for x, numbers in known if x.numel()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _LOOKUPS or not (device := self._doubt(func, args, kwargs)):
            return func(*args, **kwargs)
        with tried_on_host(device):
            return func(*args, **kwargs)

    def _doubt(self, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
        """The device, if some of the call's indices seem out of range."""
        try:
            index, low, high = _LOOKUPS[func](*args, **kwargs)
        except (TypeError, IndexError):  # an unusual call
            return None
        if type(index) is not Tensor or (index := under_vmap(index)).is_floating_point():
            return None
        if (numbers := self._known.get((index.data_ptr(), index.numel()))) is None:
            return None
        wrong = (numbers < low) | (numbers >= high)
        if "ignore_index" in kwargs:
            wrong &= numbers != kwargs["ignore_index"]
        return index.device if wrong.any() else None

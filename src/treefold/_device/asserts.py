"""Keep bad indices from a device, whose kernels assert where the CPU's raise.

A device's assert is reported by some later call, and after it the process cannot use the device.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import takewhile

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._device.transfers import HOST, Numbers
from treefold._torch.calls import Args, Func, Kwargs, Operator, map_tensors
from treefold._torch.facts import facts
from treefold._torch.internals import function_modes, under_vmap, watching_operators


def is_late(error: BaseException) -> bool:
    """Tell whether an error reports the failed assert of an earlier kernel."""
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def tried_on_host(device: torch.device) -> AbstractContextManager[None]:
    """Return a slow block in which an operator that may assert first runs on the host, to raise."""
    return nullcontext() if device.type in ("cpu", "meta") else watching_operators(_HostFirst())


class _HostFirst:
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        known, kwargs = facts(op.overloadpacket), dict(kwargs or {})

        def on_host(x: Tensor) -> Tensor:
            if known.asserts_on_floats or not x.is_floating_point():
                return x.to(HOST, copy=True)
            return torch.empty(x.shape, dtype=x.dtype, device=HOST)  # a table may be huge

        if known.asserts_on_floats or known.asserts_on_indices:
            tensors = [x for x in args if isinstance(x, Tensor)]
            usual = all(x.layout == torch.strided and not x.is_meta for x in tensors)
            if usual and not all(x.is_cpu for x in tensors):
                own, options = map_tensors(on_host, (args, kwargs))
                if torch.Tag.nondeterministic_seeded in op.tags:
                    options["generator"] = torch.Generator()
                op(*own, **options)
        return op(*args, **kwargs)


Bounds = list[tuple[object, int, int]]
"""A call's indices, each with its lowest value and one past its highest."""


def _in_table(ids: object, table: Tensor, *_: object, **__: object) -> Bounds:
    return [(ids, 0, len(table))]


def _in_classes(scores: Tensor, target: object, *_: object, **__: object) -> Bounds:
    return [(target, 0, scores.shape[min(scores.dim() - 1, 1)])]


def _along(x: Tensor, dim: int, index: object, *_: object, **__: object) -> Bounds:
    return [(index, 0, x.shape[dim])]


def _by_axis(x: Tensor, index: object, *_: object) -> Bounds:
    items = index if type(index) is tuple else [index]
    leading = takewhile(lambda i: i is not None and i is not ..., items)
    return [(i, -size, size) for i, size in zip(leading, x.shape, strict=False)]


_ALONG = ["index_select", "gather", "index_add", "index_copy", "scatter", "scatter_add"]
_ALONG += [f"{name}_" for name in _ALONG[2:]]
_LOOKUPS: dict[object, Callable[..., Bounds]] = {
    **{getattr(x, name): _along for x in (torch, Tensor) for name in _ALONG if hasattr(x, name)},
    **dict.fromkeys([F.embedding, F.embedding_bag], _in_table),
    **dict.fromkeys([F.cross_entropy, F.nll_loss], _in_classes),
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], _by_axis),
    **dict.fromkeys(
        [torch.embedding, torch.ops.aten.embedding.default], lambda x, ids, *_: _in_table(ids, x)
    ),
    F.one_hot: lambda ids, num_classes: [(ids, 0, num_classes)],
}


class CheckedLookups(TorchFunctionMode):
    """A quick block in which a lookup raises if a known index tensor is out of range.

    `known` pairs each such tensor with its numbers, in NumPy and in any order.
    """

    def __init__(self, known: Sequence[tuple[Tensor, Numbers]]) -> None:
        self._known = {(x.data_ptr(), x.numel()): numbers for x, numbers in known if x.numel()}

    def __torch_function__(
        self, func: Func, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, bounds = kwargs or {}, []
        if func in _LOOKUPS:
            with suppress(TypeError, IndexError):  # an unusual call
                bounds = _LOOKUPS[func](*args, **kwargs)
        for index, low, high in bounds:
            ignored = kwargs.get("ignore_index")
            if type(index) is Tensor and self.is_out_of_range(index, low, high, ignored):
                with tried_on_host(index.device):  # which gives torch's own error
                    return func(*args, **kwargs)
        return func(*args, **kwargs)

    def is_out_of_range(self, index: Tensor, low: int, high: int, ignored: object) -> bool:
        if type(index) is not Tensor or (index := under_vmap(index)).is_floating_point():
            return False
        numbers = self._known.get((index.data_ptr(), index.numel()))
        if numbers is None:
            return False
        return bool((((numbers < low) | (numbers >= high)) & (numbers != ignored)).any())


def require_in_range(index: Tensor, low: int, high: int, ignored: int | None = None) -> Tensor:
    """Return an index, or raise if it is known to be out of range, before a rule computes on it."""
    for mode in () if index.is_cpu else function_modes():
        if isinstance(mode, CheckedLookups) and mode.is_out_of_range(index, low, high, ignored):
            raise IndexError(f"an index is out of range for size {high}")
    return index

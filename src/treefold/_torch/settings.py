"""The settings that choose torch's kernels and their precision, and CUDA's current stream.

A call runs later than it is recorded, so it carries the `Settings` that it was made under.

>>> with torch.backends.cudnn.flags(allow_tf32=False):
...     settings = current_settings()
>>> with under_settings(settings):
...     torch.backends.cudnn.allow_tf32
False
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import call
from typing import Any

import torch

_FLAGS = {f"_get_{x}_sdp_enabled": f"_set_sdp_use_{x}" for x in ("flash", "math", "cudnn")}
_FLAGS |= {"_get_mem_efficient_sdp_enabled": "_set_sdp_use_mem_efficient"}
_FLAGS |= {
    f"_get_{x}": f"_set_{x}"
    for x in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled")
}
_FLAGS |= {"_get_sdp_priority_order": "_set_sdp_priority_order"}
# Torch 2.9 added a precision for each kind of operator. Each inherits from those listed before it.
_OPERATORS = [("generic", "all"), ("cuda", "all"), ("cuda", "conv"), ("cuda", "rnn")]
_OPERATORS += [("cuda", "matmul"), ("mkldnn", "matmul")]
if not hasattr(torch._C, "_get_fp32_precision_getter"):
    _OPERATORS = []
    _FLAGS |= {f"_get_{x}": f"_set_{x}" for x in ("cudnn_allow_tf32", "float32_matmul_precision")}

_SET_FLAGS = [getattr(torch._C, name) for name in _FLAGS.values()]
_GET_PRECISIONS = [partial(torch._C._get_fp32_precision_getter, *x) for x in _OPERATORS]
_ORDER, _PRECISIONS = [*_FLAGS].index("_get_sdp_priority_order"), slice(len(_FLAGS), -1)

Stream = tuple[int, int, int]
"""A CUDA stream's id, with the index and the type of its device."""
Settings = list[Any]
"""The flags and the precisions, which all threads share, and last this thread's stream.

They are read at every call of a traced function, so they are kept flat.
"""


def current_stream() -> Stream | None:
    """Return CUDA's current stream, or None until CUDA is in use. Torch's own function is slow."""
    if not torch.cuda.is_initialized():
        return None
    return torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice())


def set_stream(stream: Stream | None) -> None:
    """Make a stream this thread's current one, which also selects its device."""
    if stream is not None:
        torch._C._cuda_setStream(*stream)


_GETTERS = [*[getattr(torch._C, name) for name in _FLAGS], *_GET_PRECISIONS, current_stream]


def current_settings() -> Settings:
    return [*map(call, _GETTERS)]


def process_flags() -> tuple[Hashable, ...]:
    """Return the settings that last for a whole batch, and that code may test or depend on."""
    return (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
    )


def have_switched(before: Settings) -> bool:
    """Tell whether code has changed the settings.

    The order of attention kernels does not count, as torch itself changes that on first using one.
    """
    pairs = enumerate(zip(before, current_settings(), strict=True))
    return any(x != y for place, (x, y) in pairs if place != _ORDER)


def set_settings(settings: Settings) -> None:
    if settings == (before := current_settings()):
        return
    for put, value in zip(_SET_FLAGS, settings, strict=False):
        put(value)
    if settings[_PRECISIONS] != before[_PRECISIONS]:
        _set_precisions(settings[_PRECISIONS], before[_PRECISIONS])
    set_stream(settings[-1])


def _set_precisions(wanted: list[str], before: list[str]) -> None:
    # Torch's older flags raise when they are read unless they agree with these, so set them first.
    _, _, conv, _, matmul, on_host = wanted
    if wanted[2:4] != before[2:4]:
        torch._C._set_cudnn_allow_tf32(conv == "tf32")
    if wanted[4:] != before[4:]:
        lowered = "medium" if on_host == "bf16" else "high"
        torch._C._set_float32_matmul_precision(lowered if matmul == "tf32" else "highest")
    for operator, get, value in zip(_OPERATORS, _GET_PRECISIONS, wanted, strict=True):
        if get() != value:  # or else one that inherits its value would stop doing so
            torch._C._set_fp32_precision_setter(*operator, value)


@contextmanager
def under_settings(settings: Settings) -> Iterator[None]:
    before = current_settings()
    try:
        set_settings(settings)
        yield
    finally:
        set_settings(before)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Prefer other kernels, since cuDNN's spends up to a second on a plan for each new shape."""
    is_spare = torch._C._get_cudnn_sdp_enabled() and torch._C._get_math_sdp_enabled()
    try:
        if is_spare:
            torch._C._set_sdp_use_cudnn(False)
        yield
    finally:
        if is_spare:
            torch._C._set_sdp_use_cudnn(True)

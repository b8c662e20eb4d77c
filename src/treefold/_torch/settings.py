"""The settings that choose torch's kernels and their precision, and CUDA's current stream.

A call runs later than it is recorded, so it carries the `Settings` that it was made under.

>>> with torch.backends.cudnn.flags(allow_tf32=False):
...     settings = current_settings()
>>> with under_settings(settings):
...     torch.backends.cudnn.allow_tf32
False
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import call
from typing import NamedTuple

import torch

_FLAGS = {f"_get_{x}_sdp_enabled": f"_set_sdp_use_{x}" for x in ("flash", "math", "cudnn")}
_FLAGS |= {"_get_mem_efficient_sdp_enabled": "_set_sdp_use_mem_efficient"}
_FLAGS |= {
    f"_get_{x}": f"_set_{x}"
    for x in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled")
}
# Torch 2.9 added a precision for each kind of operator. Each inherits from those listed before it.
_OPERATORS = [("generic", "all"), ("cuda", "all"), ("cuda", "conv"), ("cuda", "rnn")]
_OPERATORS += [("cuda", "matmul"), ("mkldnn", "matmul")]
if not hasattr(torch._C, "_get_fp32_precision_getter"):
    _OPERATORS = []
    _FLAGS |= {f"_get_{x}": f"_set_{x}" for x in ("cudnn_allow_tf32", "float32_matmul_precision")}

_GET_FLAGS = [getattr(torch._C, name) for name in _FLAGS]
_SET_FLAGS = [getattr(torch._C, name) for name in _FLAGS.values()]
_GET_PRECISIONS = [partial(torch._C._get_fp32_precision_getter, *x) for x in _OPERATORS]

Stream = tuple[int, int, int]
"""A CUDA stream's id, with the index and the type of its device."""


class Settings(NamedTuple):
    """All threads share these but for the stream, which is None until CUDA is in use."""

    flags: tuple[bool | str, ...]
    precisions: tuple[str, ...]
    attention_order: tuple[int, ...]
    stream: Stream | None


def current_stream() -> Stream | None:
    """Return what `torch.cuda.current_stream` would, without the object that makes that slow."""
    if not torch.cuda.is_initialized():
        return None
    return torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice())


def set_stream(stream: Stream | None) -> None:
    """Make a stream this thread's current one, which also selects its device."""
    if stream is not None:
        torch._C._cuda_setStream(*stream)


def current_settings() -> Settings:
    flags, precisions = tuple(map(call, _GET_FLAGS)), tuple(map(call, _GET_PRECISIONS))
    return Settings(flags, precisions, tuple(torch._C._get_sdp_priority_order()), current_stream())


def set_settings(settings: Settings) -> None:
    if settings == (before := current_settings()):
        return
    for put, value in zip(_SET_FLAGS, settings.flags, strict=True):
        put(value)
    if settings.precisions != before.precisions:
        _set_precisions(settings.precisions, before.precisions)
    torch._C._set_sdp_priority_order(list(settings.attention_order))
    set_stream(settings.stream)


def _set_precisions(wanted: tuple[str, ...], before: tuple[str, ...]) -> None:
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

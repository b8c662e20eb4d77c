"""Torch's settings that choose kernels, such as those of `sdpa_kernel` and `cudnn.flags`."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import call

import torch

_NAMES = {f"_get_{x}_sdp_enabled": f"_set_sdp_use_{x}" for x in ("flash", "math", "cudnn")}
_NAMES |= {"_get_mem_efficient_sdp_enabled": "_set_sdp_use_mem_efficient"}
_NAMES |= {
    f"_get_{x}": f"_set_{x}"
    for x in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled")
}
_GETTERS = [getattr(torch._C, name) for name in _NAMES]
_SETTERS = [getattr(torch._C, name) for name in _NAMES.values()]
Settings = tuple[bool | torch.cuda.Stream | None, ...]


def current_settings() -> Settings:
    """Return the flags, followed by CUDA's current stream, or by None until CUDA is in use."""
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    return *map(call, _GETTERS), stream


def set_settings(settings: Settings) -> None:
    for put, value in zip(_SETTERS, settings, strict=False):
        put(value)
    if settings[-1] is not None:
        torch.cuda.set_stream(settings[-1])  # type: ignore[arg-type]


@contextmanager
def under_settings(settings: Settings) -> Iterator[None]:
    before = current_settings()
    try:
        set_settings(settings)
        yield
    finally:
        set_settings(before)

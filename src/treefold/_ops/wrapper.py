"""A module that wraps another without adding a level to its names."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import nn


class Wrapper(nn.Module):
    """Shares the weights and children of `.module`, so `state_dict` keys stay as they are."""

    module: Any
    _inner: nn.Module

    def __init__(self, module: object) -> None:
        inner = module if isinstance(module, nn.Module) else nn.Module()
        own = vars(nn.Module()) | {name: vars(inner)[name] for name in _SHARED}
        del own["training"]
        vars(self).update(own, module=module, _inner=inner)

    @property
    def training(self) -> bool:
        return self._inner.training

    @training.setter
    def training(self, training: bool) -> None:
        self._inner.training = training

    def train(self, mode: bool = True) -> Self:
        self._inner.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._inner.apply(fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from self._inner.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        self._inner._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: object, **kwargs: object) -> Self:
        self._inner._apply(*args, **kwargs)
        return self


_SHARED = (
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)

"""What a call takes from its surroundings, which may be otherwise by the time that it runs.

`torch.func.functional_call` lends a module other weights for a while, and `sdpa_kernel` chooses
other kernels. Calls under different ones get different signatures, whose steps put them back.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from treefold._ir.values import Placeholder
from treefold._torch.settings import current_settings, under_settings

Weight = tuple[nn.Module, str]


class Surroundings:
    def __init__(self, weights: Sequence[Weight], has_settings: bool) -> None:
        """Note these parameters as they are now, and torch's settings if they matter."""
        self.weights = [(m._parameters, name, m._parameters.get(name)) for m, name in weights]
        self.settings = current_settings() if has_settings else None
        self.tensors: list[Tensor] = []
        """Those that the call reads without being given them."""

    def hold(self) -> bool:
        for members, name, weight in self.weights:
            if members.get(name) is not weight:
                return False
        return self.settings is None or self.settings == current_settings()

    def now(self) -> Hashable:
        """A key for the same surroundings at this moment."""
        weights = [id(members.get(name)) for members, name, _ in self.weights]
        return *weights, self.settings and current_settings()

    def require_real(self) -> None:
        if any(isinstance(weight, Placeholder) for _, _, weight in self.weights):
            raise RuntimeError(
                "an operation's module has been given pending values as its weights. Pass them as "
                "arguments, or leave the module unmarked."
            )

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.settings:
                stack.enter_context(under_settings(self.settings))
            for members, name, weight in self.weights:
                stack.callback(_put, members, name, members.get(name, _ABSENT))
                members[name] = weight
            yield


def _put(members: dict[str, Any], name: str, weight: Any) -> None:
    members[name] = weight
    if weight is _ABSENT:
        del members[name]


_ABSENT = object()
NONE: Any = Surroundings((), False)

"""Make `type(x) is torch.Tensor` hold for a pending value, as it does in a loop.

While examples run, each module that may make such a test is lent a global `type`.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from treefold._device.staged import Staged
from treefold._record.pending import Pending
from treefold._torch.callees import Callee, lending
from treefold._trace.graph import Tracer


class _Thread(threading.local):
    depth = 0


_thread = _Thread()
_KEY = Callee("type", is_wanted=lambda: bool(_thread.depth))


def _type(*args: object, **kwargs: object) -> type:
    plain: Callable[..., type] = type
    if (found := plain(*args, **kwargs)) is Tracer:
        return _type(args[0].sample)  # type: ignore[attr-defined]
    return Tensor if issubclass(found, Pending | Staged) else found


@contextmanager
def hiding_classes(modules: Sequence[dict[str, object]]) -> Iterator[None]:
    """Open a block in which the modules with these globals see no class of treefold's tensors."""
    with lending([(names, _KEY, _type) for names in modules]):
        try:
            _thread.depth += 1
            yield
        finally:
            _thread.depth -= 1

"""Make `type(x) is torch.Tensor` hold for a pending value, as it does in a loop.

While examples run, each module that may make such a test is lent a global `type`.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from treefold._device.staged import Staged
from treefold._record.pending import Pending
from treefold._torch.callees import Callee
from treefold._trace.graph import Tracer


class _Thread(threading.local):
    depth = 0


_thread = _Thread()
_KEY = Callee("type", is_wanted=lambda: bool(_thread.depth))
_loans, _lock = Counter[int](), threading.Lock()  # by the id of a module's globals


def _type(*args: object, **kwargs: object) -> type:
    plain: Callable[..., type] = type
    if (found := plain(*args, **kwargs)) is Tracer:
        return _type(args[0].sample)  # type: ignore[attr-defined]
    return Tensor if issubclass(found, Pending | Staged) else found


@contextmanager
def hiding_classes(modules: Sequence[dict[str, object]]) -> Iterator[None]:
    """Open a block in which the modules with these globals see no class of treefold's tensors."""
    with _lock:
        borrowers = [x for x in modules if "type" not in x]
        for names in borrowers:
            names[_KEY] = _type
            _loans[id(names)] += 1
    try:
        _thread.depth += 1
        yield
    finally:
        _thread.depth -= 1
        with _lock:
            for names in borrowers:
                if _loans[id(names)] == 1:
                    del names[_KEY], _loans[id(names)]
                else:
                    _loans[id(names)] -= 1

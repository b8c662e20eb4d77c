"""Let `len`, `int` and `float` give symbols while code is traced.

The built-in ones must return plain numbers, which would pin a size or a value. So a Python module
that calls one on a tracer is lent a global of that name, and the trace starts again. For all else,
and for other threads, what is lent acts as the built-in.
"""

import builtins
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from functools import partialmethod

import torch

from treefold._torch.callees import Callee, lending
from treefold._torch.frames import knows_symbols
from treefold._torch.symbols import SYMBOLIC
from treefold._trace.graph import Retry, Tracer, active


def _is_tracing() -> bool:
    return active.graph is not None


def _len(x: Sized, /) -> int:
    return x.shape[0] if type(x) is Tracer and active.graph and x.dim() else builtins.len(x)


def _converting(plain: type, symbolic: Callable[[float], float]) -> Callable[..., object]:
    def convert(*args: object, **kwargs: object) -> object:
        x = args[0] if len(args) == 1 and not kwargs else None
        x = x.item() if type(x) is Tracer else x
        return symbolic(x) if isinstance(x, SYMBOLIC) else plain(*args, **kwargs)

    return convert


_LENT: dict[str, tuple[str, Callable[..., object]]] = {
    "len": ("len", _len),
    "int": (Callee("int", _is_tracing), _converting(int, math.trunc)),
    "float": (Callee("float", _is_tracing), _converting(float, lambda x: x * 1.0)),
}
_borrowers: dict[tuple[int, str], dict[str, object]] = {}  # their globals, by id and name
_lock = threading.RLock()


def _asking(x: Tracer, name: str) -> object:
    """Have the caller lent a built-in if it may have called that, or else give a plain number."""
    frame = sys._getframe(1)
    names, is_new = frame.f_globals, (id(frame.f_globals), name) not in _borrowers
    may_borrow = name == "len" or not knows_symbols(frame)
    if active.graph and may_borrow and is_new and name in frame.f_code.co_names:
        _borrowers[id(names), name], active.graph.must_retry = names, True
        raise Retry
    return _PLAIN[name](getattr(torch.Tensor, f"__{name}__")(x))


_PLAIN: dict[str, type] = {"len": int, "int": int, "float": float}
for _name in _LENT:
    setattr(Tracer, f"__{_name}__", partialmethod(_asking, _name))


@contextmanager
def lending_builtins() -> Iterator[None]:
    """Open a block in which each module that has asked for a built-in has our version of it."""
    with _lock, lending([(x, *_LENT[name]) for (_, name), x in _borrowers.items()]):
        yield

"""Say which example and operation an exception came from. It keeps its class and traceback."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from treefold._engine.internals import is_profiling
from treefold._engine.rehearsal import rehearse
from treefold._engine.signature import Batch, Signature

_UNNAMED = nullcontext()


def name_example(error: BaseException, index: int, total: int | None) -> None:
    error.example_index = index  # type: ignore[attr-defined]
    among = "" if total is None else f"of {total}, "
    note = f"  example:   {index} ({among}counting from 0)"
    error.__notes__ = [note, *getattr(error, "__notes__", ())]


def name_operation(error: BaseException, name: str, arguments: Sequence[object] = ()) -> None:
    types = f", called with {', '.join(map(str, arguments))}" if arguments else ""
    error.add_note(f"  operation: {name}{types}")


def profiled(signature: Signature) -> AbstractContextManager[object]:
    """Give a step its operation's name in `torch.profiler`, at no cost without one."""
    return torch.profiler.record_function(signature.name) if is_profiling() else _UNNAMED


def failing_row(
    signature: Signature, batch: Batch, error: Exception, device: torch.device
) -> int | None:
    """Find, by halving, the first call that raises such an error without the others."""

    def fails(rows: range) -> bool:
        # Some operations refuse a single row whatever it holds, as BatchNorm does.
        chosen = [rows[0]] * 2 if len(rows) == 1 else rows
        try:
            signature.run(batch.take(signature.arguments, chosen))
        except Exception as again:
            return type(again) is type(error)
        return False

    rows = range(batch.rows)
    with rehearse(device):
        while len(rows) > 1:
            halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            if not (rows := next(filter(fails, halves), range(0))):
                return None
    return rows[0]

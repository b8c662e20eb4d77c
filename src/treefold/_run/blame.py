"""Say which example and operation an exception came from. It keeps its class and traceback."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from treefold._device.asserts import is_late
from treefold._device.transfers import HOST
from treefold._ir.signature import Batch, Signature
from treefold._ragged.arrays import Ints
from treefold._state.dry_run import dry_run
from treefold._torch.frames import is_refusal


class StepRun(NamedTuple):
    """A journal entry for one step. Its batch has tensors only if the journal `is_for_check`."""

    signature: Signature
    batch: Batch
    examples: Ints
    """The example that each row belongs to."""
    is_compiled: bool = False


def name_example(error: BaseException, index: int, total: int | None) -> None:
    """Add a note that says which of `total` examples raised an error."""
    if is_late(error):
        return _blame_nobody(error)
    among = "" if total is None else f"of {total}, "
    note = f"  example:   {index} ({among}counting from 0)"
    notes = [note, *getattr(error, "__notes__", ())]
    vars(error).update(example_index=index, __notes__=notes)  # its class may refuse attributes


def rename_example(error: BaseException, index: int) -> None:
    """Make an error name the example's place in a stream, instead of that in a batch."""
    notes = getattr(error, "__notes__", ())
    vars(error)["__notes__"] = [note for note in notes if not note.startswith("  example:")]
    name_example(error, index, None)


def may_be_spurious(error: BaseException, device: torch.device) -> bool:
    """Tell whether an error may come from tensors' being pending or batched, and not in a loop.

    On a device, a `RuntimeError` may be for a bad index, for which a loop would set off an assert.
    """
    is_usual = isinstance(error, TypeError | AttributeError | AssertionError) or (
        isinstance(error, RuntimeError) and device == HOST
    )
    return is_usual and not (is_refusal(error) or hasattr(error, "_is_certain"))


def vouch_for(error: BaseException) -> None:
    """Note that an error is not to be tried again in a loop."""
    vars(error)["_is_certain"] = True


def _blame_nobody(error: BaseException) -> None:
    error.add_note(
        "A device reports an assert late, so the example and the operation are not known. "
        "td.check on the same batch, in a new process, names them."
    )


def name_operation(error: BaseException, name: str, arguments: Sequence[object] = ()) -> None:
    """Add a note that says which operation raised an error, and for what argument types."""
    types = f", called with {', '.join(map(str, arguments))}" if arguments else ""
    error.add_note(f"  operation: {name}{types}")
    if "more than 1 value per channel" in str(error):
        error.add_note(
            "BatchNorm in training takes its statistics from several rows, and this call had one. "
            "Use LayerNorm or GroupNorm, or put the BatchNorm in eval(). To take them from the "
            "other calls in a step, where there are any, give td.batched mixes_rows=True."
        )


def blame_step(error: Exception, step: StepRun, total: int | None, device: torch.device) -> None:
    """Note on a step's error which example and operation failed."""
    signature, batch, examples, _ = step
    if is_late(error):  # and nothing more can run there
        return _blame_nobody(error)
    if signature.kind.is_for_batch:  # whose fault a loop would hide
        vouch_for(error)
    if (row := _failing_row(signature, batch, error, device)) is None:
        error.add_note(f"  example:   none fails alone, only these {batch.rows} calls together")
    else:
        name_example(error, int(examples[row]), total)
    name_operation(error, signature.name, signature.arguments)


def _failing_row(
    signature: Signature, batch: Batch, error: Exception, device: torch.device
) -> int | None:
    """Find, by halving, the first call that raises such an error without the others."""

    def fails(rows: range) -> bool:
        # Some operations refuse a single row whatever it holds, as BatchNorm does.
        chosen = [rows[0]] * 2 if len(rows) == 1 else rows
        try:
            signature.run(batch.take(signature.arguments, chosen))
        except Exception as again:
            # A device's bad index is found by two checks, whose errors differ.
            return type(again) is type(error) or (device != HOST and isinstance(error, IndexError))
        return False

    rows = range(batch.rows)
    with dry_run(device):
        while len(rows) > 1:
            halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            if not (rows := next(filter(fails, halves), range(0))):
                return None
    return rows[0]

"""Find whether a loop would have saved some memory for backward.

A write that autograd does not count, as through `.data`, reaches the saved tensor in a loop, and so
changes gradients. Steps save copies, which it cannot reach. Which tensors a torch call saves is
found by making it once on filler.
"""

from collections.abc import Collection, Hashable, Iterable

import torch
from torch import Tensor

from treefold._eager.aliases import Aliases
from treefold._eager.strides import Rehearsal
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import first_positions
from treefold._ops.builtin import BuiltinKind
from treefold._ops.kind import Recorded
from treefold._ops.samples import filler
from treefold._record.builder import TapeBuilder
from treefold._torch.internals import shares_memory


class Saved:
    def __init__(self, builder: TapeBuilder, aliases: Aliases, rehearsal: Rehearsal) -> None:
        self._builder, self._aliases, self._rehearsal = builder, aliases, rehearsal
        self._places: dict[Hashable, list[int] | None] = {}
        self._spent: set[int] = set()

    def note_backward(self, outputs: Iterable[int]) -> None:
        """Note that a backward pass from these values has freed what their calls had saved."""
        self._spent.update(outputs)

    def require_unsaved(self, values: Collection[int]) -> None:
        """Refuse a write that autograd does not count, if these values' memory may be saved."""
        if not values:
            return
        owner, memory = self._aliases.owner, set(map(self._aliases.memory, values))
        for call in reversed(self._builder.calls_since(min(memory))):
            signature = self._builder.signature_of(call)
            count = first_positions(signature.results, call.lengths)[-1]
            results = range(call.first_result, call.first_result + count)
            if not self._spent.isdisjoint(results):
                self._spent.update(call.operands)
            elif signature.kind.mode.grad and not isinstance(signature.kind, BuiltinKind):
                used = [x in memory or owner(x) in memory for x in (*call.operands, *results)]
                if any(used) and self._may_save(signature, used):
                    raise NeedsLoop(
                        f"a tensor that {signature.name} may have saved for backward is changed "
                        "through .data or NumPy, which changes the gradients of a loop. Make a new "
                        "tensor instead, as masked_fill does."
                    )

    def _may_save(self, signature: Recorded, used: list[bool]) -> bool:
        if not signature.kind.target.is_torch_call:  # the user's code is not run just to find out
            return True
        if (key := signature.family or signature) not in self._places:
            self._places[key] = self._saved_places(signature)
        return (places := self._places[key]) is None or any(used[i] for i in places)

    def _saved_places(self, signature: Recorded) -> list[int] | None:
        """Return which of a torch call's operands and results it saves, or None if it fails."""
        saved: list[Tensor] = []

        def keep(x: Tensor) -> None:
            saved.append(x.detach())

        with self._rehearsal.aside() as device:
            rows = [filler(type, device).clone() for type, _ in signature.arguments]
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
                results = self._rehearsal.call(signature, rows)
            if results is None:
                return None
            tensors = enumerate([*rows, *results])
            return [i for i, x in tensors if any(shares_memory(x, y) for y in saved)]

    def forget(self) -> None:
        """Drop all that is known by the numbers of values, as the tape has started afresh."""
        self._places, self._spent = {}, set()

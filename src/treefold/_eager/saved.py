"""Find whether a loop would have saved some memory for backward.

A write that autograd does not count, as through `.data`, reaches the saved tensor in a loop, and so
changes gradients. Steps save copies, which it cannot reach. Which tensors a torch call saves is
found by making it once on filler.
"""

from collections.abc import Collection, Hashable, Iterable

import torch
from torch import Tensor

from treefold._eager.aliases import Aliases
from treefold._eager.replay import Rehearsal
from treefold._ir.outcome import NeedsLoop
from treefold._ir.rows import first_positions
from treefold._ops.builtin import BuiltinKind
from treefold._ops.kind import Recorded
from treefold._ops.samples import filler
from treefold._record.builder import TapeBuilder
from treefold._torch.internals import shares_memory


class Saved:
    def __init__(self, builder: TapeBuilder, aliases: Aliases, replay: Rehearsal) -> None:
        self._builder, self._aliases, self._replay = builder, aliases, replay
        self._places: dict[Hashable, list[int] | None] = {}
        self._spent: set[int] = set()
        self._numbering = builder.origins

    def note_backward(self, outputs: Iterable[int]) -> None:
        """A backward pass from these values has freed what their calls had saved."""
        self._forget_if_renumbered()
        self._spent.update(outputs)

    def require_unsaved(self, values: Collection[int]) -> None:
        """Call it before a write that autograd does not count, to the memory of these values."""
        if not values:
            return
        self._forget_if_renumbered()
        family, memory = self._aliases.family, set(map(self._aliases.memory, values))
        for call in reversed(self._builder.calls_since(min(memory))):
            signature = self._builder.signature_of(call)
            count = first_positions(signature.results, call.lengths)[-1]
            results = range(call.first_result, call.first_result + count)
            if not self._spent.isdisjoint(results):
                self._spent.update(call.operands)
            elif signature.kind.mode.grad and not isinstance(signature.kind, BuiltinKind):
                used = [x in memory or family(x) in memory for x in (*call.operands, *results)]
                if any(used) and self._may_save(signature, used):
                    raise NeedsLoop(
                        f"a tensor that {signature.name} may have saved for backward is changed "
                        "through .data or NumPy, which changes the gradients of a loop. Make a new "
                        "tensor instead, as masked_fill does."
                    )

    def _may_save(self, signature: Recorded, used: list[bool]) -> bool:
        if (
            not signature.kind.target.is_torch_call
        ):  # the user's code, which is not run just to find out
            return True
        if (key := signature.family or signature) not in self._places:
            self._places[key] = self._saved_places(signature)
        return (places := self._places[key]) is None or any(used[i] for i in places)

    def _saved_places(self, signature: Recorded) -> list[int] | None:
        """Which of a torch call's operands and results it saves. None if the trial fails."""
        saved: list[Tensor] = []

        def keep(x: Tensor) -> None:
            saved.append(x.detach())

        with self._replay.aside() as device:
            rows = [filler(type, device).clone() for type, _ in signature.arguments]
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
                results = self._replay.call(signature, rows)
            if results is None:
                return None
            tensors = enumerate([*rows, *results])
            return [i for i, x in tensors if any(shares_memory(x, y) for y in saved)]

    def _forget_if_renumbered(self) -> None:
        if self._numbering is not self._builder.origins:
            self._numbering, self._places, self._spent = self._builder.origins, {}, set()

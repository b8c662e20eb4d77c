"""What a tape's calls cost in memory, and which of its values must not be freed."""

from itertools import compress
from typing import NamedTuple

from treefold._ir.signature import Signature
from treefold._ir.tape import SIGNATURE, Calls, Tape
from treefold._ragged.arrays import Ints, ints, with_room


class Reachable(NamedTuple):
    """The values that examples can still reach."""

    values: Ints
    """The pending values in use, and all that a write through one of them would read."""
    share_memory: bool
    """Whether one of those in use shares its memory with another, or with a real tensor."""


def _may_learn(signature: Signature) -> bool:
    """Tell whether in grad mode a result may need a gradient though no argument does."""
    has_weights = signature.kind.weight_size or not signature.kind.is_torch_call
    dtypes = [slot.type.dtype for slot in signature.results]
    return bool(has_weights) and any(x.is_floating_point or x.is_complex for x in dtypes)


class Costs:
    """What the signatures of one tape say about its memory. Each is looked at once."""

    def __init__(self) -> None:
        self.has_gradients = False
        self._bytes, self._count = ints([]), 0

    def of(self, tape: Tape) -> "Costs":
        """Take in the tape's new signatures, and return this object."""
        if new := tape.signatures[self._count :]:
            modes = [x.kind.mode.grad for x in new]
            self.has_gradients = self.has_gradients or any(map(_may_learn, compress(new, modes)))
            self._bytes = with_room(self._bytes, len(tape.signatures))
            self._bytes[self._count : len(tape.signatures)] = [
                0 if grad else sum([type.numel * type.dtype.itemsize for type, _ in x.results])
                for x, grad in zip(new, modes, strict=True)
            ]
            self._count = len(tape.signatures)
        return self

    def bytes_made_by(self, calls: Calls) -> int:
        """Return the bytes of the calls' results, except in grad mode: backward keeps those."""
        return int(self._bytes[calls.table[:, SIGNATURE]].sum())

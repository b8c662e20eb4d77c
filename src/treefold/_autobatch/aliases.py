"""Follow changes in place. A pending value is pointed at its new value; its views cannot be."""

from collections.abc import Mapping, Sequence

from treefold._autobatch.callee import WHOLE, OperationSignature
from treefold._autobatch.constants import Constants
from treefold._autobatch.pending import Pending
from treefold._autobatch.pool import Pool
from treefold._engine.signature import first_positions
from treefold._engine.tape import Tape

_REAL = 0


class Aliases:
    """Which values would share memory in a loop. Most models never ask, so it is found late."""

    def __init__(self, tape: Tape, constants: Constants, pool: Pool) -> None:
        self._tape, self._constants, self._pool = tape, constants, pool
        self._families: dict[int, int] = {}
        self._count, self._calls_seen = _REAL, 0

    def __contains__(self, value: int) -> bool:
        self.catch_up()
        return value in self._families

    def require_alone(self, x: Pending) -> None:
        if x.value not in self:
            return
        family = self._families[x.value]
        if family == _REAL or any(
            other is not x and self._families.get(other.value) == family
            for other in self._pool.sweep()
        ):
            raise RuntimeError(
                f"a pending {x.row_type} is changed in place while it shares memory with another "
                "tensor, which would not see the change. Change a clone, or write x = x + y."
            )

    def catch_up(self) -> None:
        tape = self._tape
        for index, signature in enumerate(tape.signatures_from(self._calls_seen), self._calls_seen):
            if isinstance(signature, OperationSignature) and signature.outcome.views:
                _, _, first, operands, lengths = tape[index]
                self._add(signature, first, operands, lengths)
        self._calls_seen = len(tape)

    def renumber(self, numbers: Mapping[int, int]) -> None:
        """The tape has started afresh, after a `catch_up`."""
        self._families = {numbers[old]: n for old, n in self._families.items() if old in numbers}
        self._calls_seen = 0

    def _add(
        self,
        signature: OperationSignature,
        first: int,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> None:
        starts = first_positions(signature.results, lengths)
        for slot, places in signature.outcome.views:
            self._count += 1
            family = _REAL if slot == WHOLE else self._count
            if slot is not None and slot != WHOLE and signature.arguments[slot].list_index < 0:
                base = operands[first_positions(signature.arguments, lengths)[slot]]
                is_real = self._constants.is_tensor(base)
                family = _REAL if is_real else self._families.setdefault(base, family)
            for place in places:
                if signature.results[place].list_index < 0:
                    self._families[first + starts[place]] = family


def written_into_real() -> RuntimeError:
    return RuntimeError(
        "a call that runs later writes to a real tensor, which would not see the change. Make a "
        "new tensor instead: x = x + y, torch.stack(rows), or a clone inside the operation."
    )

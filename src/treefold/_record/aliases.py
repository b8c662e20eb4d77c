"""Know which pending values would share memory in a loop.

A change in place points a pending value at its new value. Its views cannot follow, so such a change
is refused while one of them is in use.
"""

from collections.abc import Mapping, Sequence
from typing import cast

from treefold._ir.outcome import STATIC
from treefold._ir.signature import first_positions
from treefold._ops.regrouping import RegroupSignature
from treefold._ops.signature import Recorded
from treefold._record.builder import TapeBuilder
from treefold._record.pending import Pending

_REAL = 0


class Aliases:
    """Which values would share memory in a loop. Most models never ask, so it is found late."""

    def __init__(self, builder: TapeBuilder) -> None:
        self._tape, self._constants, self._pool = builder.tape, builder.constants, builder.pool
        self._families: dict[int, int] = {}
        self._count, self._calls_seen = _REAL, 0

    def __contains__(self, value: int) -> bool:
        self.catch_up()
        return value in self._families

    def may_be_view(self, value: int) -> bool:
        if value in self._families or not len(self._tape):
            return value in self._families
        return bool(cast(Recorded, self._tape.maker(value)).outcome.views)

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
            if isinstance(signature, Recorded) and signature.outcome.views:
                _, _, first, operands, lengths = tape[index]
                self._add(signature, first, operands, lengths)
        self._calls_seen = len(tape)

    def renumber(self, numbers: Mapping[int, int]) -> None:
        """The tape has started afresh, after a `catch_up`."""
        self._families = {numbers[old]: n for old, n in self._families.items() if old in numbers}
        self._calls_seen = 0

    def _add(
        self,
        signature: Recorded,
        first: int,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> None:
        starts = first_positions(signature.results, lengths)
        for slot, places in signature.outcome.views:
            self._count += 1
            family = _REAL if slot == STATIC else self._count
            if slot is not None and slot != STATIC and signature.arguments[slot].list_index < 0:
                base = operands[first_positions(signature.arguments, lengths)[slot]]
                is_real = self._constants.is_tensor(base)
                family = _REAL if is_real else self._families.setdefault(base, family)
            for place in places:
                values = range(first + starts[place], first + starts[place + 1])
                if signature.results[place].list_index < 0 or isinstance(
                    signature, RegroupSignature
                ):
                    self._families.update(dict.fromkeys(values, family))

"""Follow changes in place. A pending value is pointed at its new value; its views cannot be."""

from collections.abc import Iterable, Mapping

from treefold._autobatch.pending import Pending
from treefold._autobatch.pool import Pool

_REAL = 0


class Aliases:
    """Which values would share memory in a loop."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._families: dict[int, int] = {}
        self._count = _REAL

    def __contains__(self, value: int) -> bool:
        return value in self._families

    def add(self, views: Iterable[int], base: int | None) -> None:
        """Note views of a value, or of a real tensor if `base` is None."""
        self._count += 1
        family = _REAL if base is None else self._families.setdefault(base, self._count)
        for view in views:
            self._families[view] = family

    def require_alone(self, x: Pending) -> None:
        family = self._families.get(x.value)
        if family is None:
            return
        if family == _REAL or any(
            other is not x and self._families.get(other.value) == family
            for other in self._pool.sweep()
        ):
            raise RuntimeError(
                f"a pending {x.row_type} is changed in place while it shares memory with another "
                "tensor, which would not see the change. Change a clone, or write x = x + y."
            )

    def renumber(self, numbers: Mapping[int, int]) -> None:
        self._families = {numbers[old]: n for old, n in self._families.items() if old in numbers}


def written_into_real() -> RuntimeError:
    return RuntimeError(
        "a call that runs later writes to a real tensor, which would not see the change. Make a "
        "new tensor instead: x = x + y, torch.stack(rows), or a clone inside the operation."
    )

"""Find out whether a `batched` operation keeps its rows apart, as calls of different examples need.

It is run on copies of one call. Other numbers in some rows show most mixing outright. Since a
clamp or a branch can hide it for this sample, the torch calls are compared too, between runs with
different numbers of rows: a value that follows from the rows, and does not grow with them, pools
them.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treefold._device.random_state import RandomState
from treefold._ir.rows import Slot
from treefold._ir.signature import Batch
from treefold._torch.calls import Args, Kwargs, tensors_among
from treefold._torch.compare import close, gradients_of, uneven
from treefold._torch.facts import facts
from treefold._torch.frames import is_library, users_line
from treefold._torch.graph import runs_python
from treefold._torch.internals import without_function_modes

Run = Callable[[Batch, AbstractContextManager[object]], Sequence[Tensor]]
"""A dry run of the operation, with its own code inside the block that is given."""
Alteration = Callable[[Tensor], Tensor]

_MAX_ROWS, _MAX_NUMBERS = 1025, 2**20  # of the largest run, and of all that its calls make


class RowTrials:
    """Trials of one operation. `sample` is a batch whose first call serves for all of them."""

    def __init__(self, run: Run, slots: Sequence[Slot], sample: Batch, is_random: bool) -> None:
        self._run, self._slots, self._sample, self._is_random = run, slots, sample, is_random
        self._expected, self._calls = self._logged(2)

    def on_far_numbers(self) -> None:
        """Run the operation on extreme numbers, which may take it down a branch with an effect."""
        for change in _EXTREMES:
            with suppress(Exception):
                batch = self._copies(2)
                self._run(batch._replace(tensors=list(map(change, batch.tensors))), nullcontext())

    def surely_mix(self) -> bool:
        """Tell whether one call's results change when only the other call's floats do."""
        return not self._is_random and self._differ_by(_moved_floats)

    def why_they_may_mix(self) -> str:
        """Return a phrase such as "pools its rows at model.py:41", or "" if rows stay apart."""
        changes = [_moved_floats] * self._is_random + [_halved_integers, _next_integers]
        if any(map(self._differ_by, changes)) or any(map(self._differ_when, _EXTREMES)):
            return "mixes rows"
        with suppress(Exception):  # then a step of that size raises too
            if reason := self._pooling(self._logged(3)[1]):
                return reason
        return "depends on its number of rows" if self._count_rows() else ""

    def _copies(self, count: int) -> Batch:
        return self._sample.take(self._slots, [0] * count)

    def _logged(self, count: int, flipped: int = -1) -> tuple[Sequence[Tensor], list["_Call"]]:
        batch = self._copies(count)
        log = _Log(batch.tensors, self._is_random, flipped)
        results = self._run(batch, log)
        return results, [*log.calls, _Call(None, log.sources(results), (), (), "")]

    def _run_changed(self, change: Alteration, *halves: int) -> Sequence[Tensor]:
        """Run two copies of the call, with changed numbers in those that `halves` names."""
        batch = self._copies(2)
        for half in halves:
            batch = batch._replace(tensors=[_with_half(x, half, change) for x in batch.tensors])
        return self._run(batch, nullcontext())

    def _differ_by(self, change: Alteration) -> bool:
        """Tell whether a call's results differ when only the other call's numbers are changed."""

        def is_as_before(half: int, change: Alteration) -> bool:
            return _agree(self._run_changed(change, half), 2, 1 - half, self._expected, 1 - half)

        if all(change(x) is x for x in self._sample.tensors):
            return False
        try:
            differs = not (is_as_before(0, change) and is_as_before(1, change))
            return differs and is_as_before(0, lambda x: x)  # or else it never repeats
        except Exception:  # it does not take those numbers
            return False

    def _differ_when(self, change: Alteration) -> bool:
        """Tell whether a changed or a usual call's results depend on which one is beside it."""
        run = partial(self._run_changed, change)
        if not any(x.is_floating_point() for x in self._sample.tensors):
            return False
        try:
            both, first, second = run(0, 1), run(0), run(1)
            pairs = (first, both, 0), (second, self._expected, 0), (first, self._expected, 1)
            differs = not all(_agree(x, 2, row, y, row) for x, y, row in pairs)
            return differs and _agree(run(), 2, 0, self._expected, 0)  # or else it never repeats
        except Exception:  # it does not take those numbers
            return False

    def gradients_mix(self) -> bool:
        """Tell whether one call's argument gradients depend on the other's result gradients.

        An `autograd.Function` runs its own backward in this, so watch for effects meanwhile.
        """
        with suppress(Exception):
            batch = self._copies(2)
            given = [x.detach().requires_grad_(x.is_floating_point()) for x in batch.tensors]
            results = self._run(batch._replace(tensors=[x.clone() for x in given]), nullcontext())
            if not all(x.is_cpu for x in results) and any(map(runs_python, results)):
                return False  # it would run on a device's own thread, unwatched

            def gradients(change: Alteration, half: int) -> list[Tensor]:
                return gradients_of(results, given, lambda x: _with_half(uneven(x), half, change))

            both = gradients(torch.clone, 0)
            for half in (0, 1):
                if not _agree(gradients(torch.zeros_like, 1 - half), 2, half, both, half):
                    return _agree(gradients(torch.clone, 0), 2, half, both, half)  # if it repeats
        return False

    def _count_rows(self) -> bool:
        """Tell whether a call's results depend on the number of calls, or on its own place."""
        per_row = sum(size for call in self._calls for size in call.sizes) // 2 + 1
        most = min(_MAX_NUMBERS // per_row, _MAX_ROWS)
        for count in () if self._is_random else {1, max(most, 3)}:
            with suppress(Exception):
                found = self._run(self._copies(count), nullcontext())
                if not all(_agree(found, count, row, self._expected, 0) for row in {0, count - 1}):
                    return True
        return False

    def _pooling(self, others: list["_Call"]) -> str:
        """Compare the torch calls with those for more rows, and describe any that pools rows."""
        if [x.function for x in self._calls] != [x.function for x in others]:
            return "depends on its number of rows" if self._is_random else ""  # it may loop on them
        pooled: dict[int, str] = {}  # by a call's place, how its result comes to serve all rows
        for place, (call, other) in enumerate(zip(self._calls, others, strict=True)):
            cause = next((pooled[x] for x in call.sources if x in pooled), "")
            known = facts(call.function)
            if call.numbers != other.numbers and known.arithmetic and call.sources:
                cause = f"depends on its number of rows at {call.line}"
            if not cause and any(call.sizes) and call.sizes == other.sizes:
                if call.is_random:
                    cause = f"makes one random draw for all its rows at {call.line}"
                elif call.sources:
                    cause = f"pools its rows at {call.line}"
            if call.is_users_read and call.sources and known.reads_all:
                return f"takes its rows out of torch at {call.line}"
            if cause and call.is_users_read and not self._only_checks(place):
                return f"decides by all its rows at {call.line}"
            if cause:
                pooled[place] = cause
        return pooled.get(len(others) - 1, "")

    def _only_checks(self, place: int) -> bool:
        """Tell whether a test of a value raises if it goes the other way, as `assert` does."""
        try:
            self._logged(2, flipped=place)
        except Exception:
            return self._calls[place].function is Tensor.__bool__
        return False


class _Call(NamedTuple):
    function: object
    sources: Sequence[int]
    """The earlier calls through which it follows from the rows, with -1 for the rows themselves."""
    sizes: Sequence[int]
    numbers: Sequence[object]
    line: str
    is_random: bool = False
    is_users_read: bool = False


class _Log(TorchFunctionMode):
    """Notes torch calls. The one at the place `flipped` gives the opposite of its truth value."""

    def __init__(self, rows: Sequence[Tensor], may_draw: bool, flipped: int) -> None:
        self.calls: list[_Call] = []
        self._makers = {id(x): (-1, x) for x in rows}  # the tensor is kept, and so is its id
        self._device, self._may_draw, self._flipped = rows[0].device, may_draw, flipped

    def sources(self, arguments: object) -> list[int]:
        return [self._makers[id(x)][0] for x in tensors_among(arguments) if id(x) in self._makers]

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs, known = kwargs or {}, facts(func)
        with without_function_modes():
            before = RandomState.capture(self._device) if self._may_draw else None
        result = func(*args, **kwargs)
        with without_function_modes():
            is_random = self._may_draw and RandomState.capture(self._device) != before
            made = tensors_among(list(result) if isinstance(result, tuple) else result)
            made = list(args[:1]) if func is Tensor.__setitem__ else made
            sizes = [x.numel() for x in made]
        used = args[:1] if known.uses_type_of_second else (args, kwargs)
        sources = [] if known.uses_only_type else self.sources(used)
        if sources or is_random:
            self._makers.update({id(x): (len(self.calls), x) for x in made})
        is_read = known.reads and not is_library(sys._getframe(1))
        numbers = [x for x in args if type(x) in (int, float)]
        self.calls.append(_Call(func, sources, sizes, numbers, users_line(), is_random, is_read))
        return not result if len(self.calls) - 1 == self._flipped else result


def _agree(found: Sequence[Tensor], count: int, row: int, pair: Sequence[Tensor], own: int) -> bool:
    """Tell whether call `row` among `count` has the results of call `own` in a pair."""
    return all(
        close(x.detach().tensor_split(count)[row], y.detach().tensor_split(2)[own])
        for x, y in zip(found, pair, strict=True)
    )


def _with_half(x: Tensor, half: int, change: Alteration) -> Tensor:
    halves = list(x.detach().tensor_split(2))
    halves[half] = change(halves[half])
    return torch.cat(halves).requires_grad_(x.requires_grad).clone()


def _moved_floats(x: Tensor) -> Tensor:
    return x + 0.5 * (0.5 - x) if x.is_floating_point() else x


def _far_floats(scale: float, x: Tensor) -> Tensor:
    return scale * (1 + x.abs()) if x.is_floating_point() else x


_EXTREMES = partial(_far_floats, 1e3), partial(_far_floats, -1e3)
"""These get past the thresholds of clamps and masks."""


def _halved_integers(x: Tensor) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        return x
    return ~x if x.dtype is torch.bool else x // 2


def _next_integers(x: Tensor) -> Tensor:
    """Add one to a tensor unless it holds floats or bools.

    This changes a sample of integer zeros, which halving leaves as it is.
    """
    return x if x.is_floating_point() or x.dtype is torch.bool else x + 1

"""Learn what an operation returns by trying it once, and remember that across batches.

A probe uses the call's real arguments, since filler values break real cells. Those are computed on
the side and thrown away, so the first batch has the same steps and random draws as any later one.
Only torch calls, which meet a new shape with each size of example, try filler first.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from types import EllipsisType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treefold._autobatch.callee import VMAP, Callee, Outcome, call, viewed
from treefold._autobatch.lifting import examine
from treefold._autobatch.spec import Spec, Whole, map_spec, slots
from treefold._engine.arrays import bounds
from treefold._engine.blame import name_operation
from treefold._engine.internals import version
from treefold._engine.mode import TRAINING, Mode
from treefold._engine.rehearsal import rehearse
from treefold._engine.signature import Batch, Slot, first_positions
from treefold._engine.tape import Tape

_PLAIN = str | bytes | int | float | complex | EllipsisType | Enum | None
_OPTIONS = torch.dtype | torch.device | torch.memory_format | torch.layout
_MAX_REMEMBERED = 20_000


class Prober:
    """Probes the calls of one tape."""

    def __init__(
        self, tape: Tape, device: torch.device, known: Callable[[int], Tensor | None]
    ) -> None:
        """`known` gives the tensor of a value that needs no computing."""
        self._tape, self._device, self._known = tape, device, known
        self._samples: dict[int, Tensor] = {}
        self.initialised_weights = False

    def probe(
        self, callee: Callee, spec: Spec, mode: Mode, operands: list[int], lengths: list[int]
    ) -> tuple[Outcome, Iterable[nn.Module]]:
        """The outcome, and the modules that had a part in it. `compute` the operands first."""
        if callee.lifted:
            rows = [self._samples[value] for value in operands]
            with rehearse(self._device), _counting(mode).entered():
                return examine(callee.function, spec, rows, self._device), ()
        with rehearse(self._device, _owner(callee)) as rehearsal, _counting(mode).entered():
            batch = self._twice(slots(spec), operands, lengths)
            versions = list(map(version, batch.tensors))
            results, tensors = call(callee, spec, batch)
        self.initialised_weights |= bool(rehearsal.lazy)
        overwrites = tuple(i for i, x in enumerate(batch.tensors) if version(x) != versions[i])
        views = viewed(tensors, batch.tensors, [])
        return Outcome(results, overwrites, views), rehearsal.modules.values()

    def guess(self, callee: Callee, spec: Spec, mode: Mode, operands: list[int]) -> Outcome | None:
        """A torch call's outcome, if it batches with filler for the floats that are not known."""
        if not callee.lifted:
            return None
        rows, generator = [], torch.Generator().manual_seed(0)
        with suppress(Exception), rehearse(self._device), _counting(mode).entered():
            for (type, _), value in zip(slots(spec), operands, strict=True):
                if (row := self._known(value)) is None:
                    row = torch.rand(type.shape, dtype=type.dtype, generator=generator)
                    row = row.to(self._device).requires_grad_()
                rows.append(row)
            outcome = examine(callee.function, spec, rows, self._device)
            if outcome.method == VMAP:
                return outcome
        return None

    def forget(self) -> None:
        """Values have been renumbered."""
        self._samples.clear()

    def compute(self, values: Sequence[int]) -> None:
        """Work out these values on the side, one call at a time."""
        tape, samples = self._tape, self._samples

        def is_known(value: int) -> bool:
            if value not in samples and (tensor := self._known(value)) is not None:
                samples[value] = _cut_off(tensor)
            return value in samples

        needed = tape.ancestors(values, is_known)
        if not needed:
            return
        with rehearse(self._device) as rehearsal:
            for index in needed:
                number, _, first, operands, lengths = tape[index]
                signature: Any = tape.signatures[number]
                for module in _owner(signature.callee):
                    rehearsal.protect(module)
                try:
                    with _counting(signature.mode).entered():
                        results = signature.run(self._twice(signature.arguments, operands, lengths))
                except Exception as error:
                    name_operation(error, signature.name, signature.arguments)
                    raise
                with TRAINING.entered():
                    rows = [row for x in results for row in _cut_off(x)[: len(x) // 2]]
                samples.update(enumerate(rows, first))

    def _twice(
        self, slots: Sequence[Slot], operands: Sequence[int], lengths: Sequence[int]
    ) -> Batch:
        """A batch of one call, repeated: one row would hide a lost axis and upset BatchNorm."""
        rows = [self._samples[value] for value in operands]
        return repeated(2, slots, rows, lengths, self._device)


def repeated(
    times: int,
    slots: Sequence[Slot],
    rows: Sequence[Tensor],
    lengths: Sequence[int],
    device: torch.device,
) -> Batch:
    """A batch that holds copies of one call."""
    tensors = []
    edges = pairwise(first_positions(slots, lengths))
    for (type, list_index), (start, stop) in zip(slots, edges, strict=True):
        part = list(rows[start:stop]) * times
        if times == 1 and list_index < 0:
            tensors.append(part[0][None])  # a view, so that a write to it reaches the caller
        else:
            tensors.append(torch.stack(part) if part else type.empty(0, device))
    offsets = [torch.from_numpy(bounds([length] * times)).to(device) for length in lengths]
    return Batch(times, tensors, offsets)


def _cut_off(x: Tensor) -> Tensor:
    """Out of the real graph, but still differentiable: an operation may take its own gradients."""
    return x.detach().requires_grad_(x.requires_grad)


def _counting(mode: Mode) -> Mode:
    """Inference mode keeps no versions, and lazy weights made in it could never be trained."""
    return mode._replace(inference=False)


def _owner(callee: Callee) -> list[nn.Module]:
    owner = getattr(callee.function, "__self__", callee.function)
    return [owner] if isinstance(owner, nn.Module) else []


class _Entry(NamedTuple):
    outcome: Outcome
    objects: list[weakref.ref[Any]]
    """What the key names by id, which means nothing once they are gone."""
    modules: list[tuple[weakref.ref[nn.Module], Hashable]]


_remembered: dict[Hashable, _Entry] = {}


class Memory:
    """The place where one signature's outcome is remembered. It keeps no model or tensor alive."""

    def __init__(self, callee: Callee, spec: Spec, *circumstances: Hashable) -> None:
        self._objects: list[weakref.ref[Any]] = []
        self._lasting = True
        arguments = map_spec(lambda x: self._typed(x.value) if type(x) is Whole else x, spec)
        # Torch's functions last, and not all of them can be referred to weakly.
        function = callee if callee.lifted else self._typed(callee.function)
        self._key = (function, arguments, *circumstances)

    def recall(self) -> Outcome | None:
        entry = _remembered.get(self._key) if self._lasting else None
        if entry is None or any(ref() is None for ref in entry.objects):
            return None
        same = all((m := ref()) is not None and _state(m) == state for ref, state in entry.modules)
        return entry.outcome if same else None

    def remember(self, outcome: Outcome, modules: Iterable[nn.Module]) -> None:
        if len(_remembered) >= _MAX_REMEMBERED:
            forget_outcomes()
        if self._lasting:
            states = [(weakref.ref(module), _state(module)) for module in modules]
            _remembered[self._key] = _Entry(outcome, self._objects, states)

    def _typed(self, value: Any) -> Any:
        if isinstance(value, _PLAIN | _OPTIONS):
            return type(value), repr(value)
        if isinstance(value, Tensor | np.ndarray):
            traits = [getattr(value, name, None) for name in ("requires_grad", "layout")]
            return type(value), tuple(value.shape), value.dtype, *traits
        if isinstance(value, tuple):
            return type(value), *map(self._typed, value)
        if isinstance(value, MethodType):
            return self._typed(value.__self__), self._typed(value.__func__)
        try:
            self._objects.append(weakref.ref(value))
        except TypeError:
            self._lasting = False
        return id(value)


def forget_outcomes() -> None:
    _remembered.clear()


def _state(module: nn.Module) -> Hashable:
    """What may change the types that a module gives."""
    tensors = [*module._parameters.values(), *module._buffers.values()]
    types = [(x.shape, x.dtype) for x in tensors if x is not None and not nn.parameter.is_lazy(x)]
    return module.training, *map(id, module._modules.values()), *types

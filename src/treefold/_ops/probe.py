"""Learn, by dry runs on one call, what a `batched` operation gives and whether it may run in steps.

It may not if it has effects, or if its rows may mix. Each call then runs by itself, at once.
What is learned holds for as long as all that the operation's code reads stays the same.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from treefold._device.random_state import RandomState
from treefold._ir.outcome import AT_ONCE, Outcome, find_views
from treefold._ir.reason import Cause, Reason
from treefold._ir.signature import Batch
from treefold._ir.structure import Static, on_devices, slots
from treefold._ops.batched import call
from treefold._ops.context import context
from treefold._ops.kind import CallKind
from treefold._ops.memory import Memory, Store
from treefold._ops.row_trials import RowTrials
from treefold._ops.samples import counting, owner_of
from treefold._ops.target import Target
from treefold._state.dry_run import DryRun, dry_run
from treefold._state.effects import Observed, observe
from treefold._state.places import Place
from treefold._state.snapshot import Change, OtherThreads, Snapshot
from treefold._state.usage import Purpose
from treefold._torch.facts import facts
from treefold._torch.internals import version
from treefold._torch.mode import current_mode
from treefold._torch.modules import has_global_hooks
from treefold._torch.settings import current_settings, have_switched, set_settings
from treefold._tuning import counts

ALONE = Outcome(Static(None), method=AT_ONCE)
"""The outcome of a call that runs by itself, and so needs no types."""

Result = TypeVar("Result")
_MAX_KEPT = 4  # for one kind of call, such as one under train() and one under eval()


class Probed(NamedTuple):
    """What a probe found out about a kind of call."""

    outcome: Outcome
    snapshot: Snapshot
    """All that the operation's code reads."""
    obstacle: Reason | None = None
    """Why its calls cannot share a step, if so. After an effect, their order matters too."""
    has_settings: bool = False
    """Whether torch's settings choose any of its kernels."""
    has_weights: bool = True
    is_random: bool = False
    written: Sequence[Place[Any]] = ()
    """If it mixes rows on purpose, the Python state that each of its steps changes."""
    states: list[bool] | None = None
    """The list that its signatures share as their `states`, so that one batch teaches the next."""


class Prober:
    """Finds what is known of one batch's calls, and probes those that are new."""

    def __init__(self, store: Store, circumstances: Hashable, device: torch.device) -> None:
        """`store` is the model's. `circumstances` are all else that an outcome may depend on."""
        self._store, self._circumstances, self._device = store, circumstances, device
        self.has_initialised_weights = False

    def recall(self, kind: CallKind, mixes_rows: bool) -> Probed | None:
        """Return what an earlier probe found of this kind, if that still holds."""
        known = self._memory(kind, mixes_rows).recall() or []
        outcomes = {probed.outcome for probed in known}
        is_steady = len(known) == _MAX_KEPT and len(outcomes) == 1
        for probed in known:
            if not (changes := probed.snapshot.changes()):
                return probed
            is_smooth = is_steady and not probed.snapshot.reach.usage.compares
            if not probed.obstacle and all(_is_alike(x, is_smooth) for x in changes):
                snapshot = probed.snapshot.copy()
                snapshot.accept(changes)
                snapshot.add([change.new for change in changes])
                return probed._replace(snapshot=snapshot, states=None)
        return None

    def probe(self, kind: CallKind, mixes_rows: bool, sample: Batch) -> Probed:
        """Probe a kind of call and remember the result. The first call of `sample` is of it."""
        counts.probes += 1
        trial = _Trial(kind, sample, self._device)
        probed, seen = trial.observed(mixes_rows)
        if seen.lazy:  # whose weights and hooks the next run will be the first to show
            self.has_initialised_weights = True
            probed, seen = trial.observed(mixes_rows)
        if not (mixes_rows or probed.obstacle):
            others = OtherThreads()
            rows = RowTrials(trial.run, slots(kind.pattern), sample, probed.is_random)
            effect = observe(rows.on_far_numbers, probed.snapshot, is_for_one=False).effect
            mixes = not effect and rows.surely_mix()
            obstacle = effect or (not mixes and rows.why_they_may_mix()) or ""
            if kind.mode.grad and not (mixes or obstacle):
                backward = observe(rows.gradients_mix, probed.snapshot, is_for_one=False)
                effect, obstacle = backward.effect, "mixes gradients" * bool(backward.result)
            if effect := effect or _undone(probed.snapshot, others):
                probed = Probed(ALONE, probed.snapshot, Reason(Cause.EFFECT, effect))
            elif mixes:
                if context.checks_rows:
                    raise RuntimeError(_MIXES_ROWS)
                return probed
            elif obstacle:
                probed = Probed(ALONE, probed.snapshot, Reason(Cause.MIXED_ROWS, obstacle))
        memory = self._memory(kind, mixes_rows)
        memory.remember([probed, *(memory.recall() or [])][:_MAX_KEPT])
        return probed

    def _memory(self, kind: CallKind, mixes_rows: bool) -> Memory[list[Probed]]:
        details = kind.mode, self._circumstances, mixes_rows, has_global_hooks()
        return Memory(kind.target, kind.pattern, *details, store=self._store)


_MIXES_ROWS = (
    "an operation mixes rows: one call's result depends on the others in its step, which belong to "
    "other examples. Its arguments have the calls along their first axis, so reduce over other "
    "axes. Data of shape [1, width] arrives as [rows, 1, width], and would broadcast against "
    "[rows, width]. If it is meant to, give td.batched mixes_rows=True."
)


class _Trial(NamedTuple):
    """Makes dry runs of a kind of call, on copies of the first call in `sample`."""

    kind: CallKind
    sample: Batch
    device: torch.device

    def run(self, batch: Batch, block: AbstractContextManager[object]) -> Sequence[Tensor]:
        kind = self.kind
        with dry_run(self.device, owner_of(kind.target)), counting(kind.mode).entered():
            tensors = [x.clone() if x.is_inference() else x for x in batch.tensors]  # to be written
            with block:
                return call(kind.target, kind.pattern, batch._replace(tensors=tensors))[1]

    def observed(self, mixes_rows: bool) -> tuple[Probed, DryRun]:
        """Find the call's outcome and effects. It runs on two rows: one would hide a lost axis."""
        kind, sample, device = self
        target, shared = kind.target, kind.shared
        snapshot = reads_of(target, [x for x in kind.statics if not isinstance(x, Tensor)])
        with dry_run(device, owner_of(target)) as seen, counting(kind.mode).entered():
            batch = sample.take(slots(kind.pattern), [0, 0])
            run = partial(call, target, kind.pattern, batch)
            versions = list(map(version, batch.tensors))
            found, effect, changes, _ = effects_of(
                run, snapshot, seen, shared=shared, is_for_one=False, may_stop=not mixes_rows
            )
        if found is None or (effect and not mixes_rows):
            return Probed(ALONE, snapshot, Reason(Cause.EFFECT, effect)), seen
        snapshot.forget(written := [change.place for change in changes])
        results, tensors = found
        results = on_devices(results, [None if x.device == device else x.device for x in tensors])
        overwrites = tuple(i for i, x in enumerate(batch.tensors) if version(x) != versions[i])
        used = [x for x in (*shared, *snapshot.reach.tensors) if id(x) in seen.tensors]
        probed = Probed(
            Outcome(results, overwrites, find_views(tensors, batch.tensors, [])),
            snapshot,
            has_settings=any(facts(x).follows_settings for x in seen.functions),
            has_weights=any(x.requires_grad or isinstance(x, nn.Parameter) for x in used),
            is_random=seen.random,
            written=written,
            states=[],
        )
        return probed, seen


def reads_of(target: Target, given: Sequence[object] = ()) -> Snapshot:
    """Start a snapshot of what a marked function reads, which `effects_of` completes."""
    global_hooks = vars(nn.modules.module)["_global_forward_hooks"]
    return Snapshot.of(Purpose.OPERATION, [target.function, *given, global_hooks])


def effects_of(
    run: Callable[[], Result], snapshot: Snapshot, seen: DryRun, **options: Any
) -> Observed[Result]:
    """Call `observe` inside the dry run `seen`, and add the effects that only a dry run shows."""
    before = RandomState.capture(torch.device("cpu"))
    mode, settings, dtype = current_mode(), current_settings(), torch.get_default_dtype()
    try:
        found = observe(run, snapshot, **options)
    finally:
        has_switched = (mode, dtype) != (current_mode(), torch.get_default_dtype())
        if has_switched := has_switched or have_switched(settings):
            mode.restore()
            set_settings(settings)
            torch.set_default_dtype(dtype)
    modules = snapshot.reach.modules
    effects = [
        found.effect,
        "leaves one of torch's modes or settings changed" * has_switched,
        "changes a buffer" * seen.has_changed_buffers(),
        "draws random numbers with NumPy"
        * (RandomState.capture(torch.device("cpu")).numpy != before.numpy),
        "has a backward hook" * any(x._backward_hooks or x._backward_pre_hooks for x in modules),
        "is called under a global module hook" * has_global_hooks(),
    ]
    return found._replace(effect=next(filter(None, effects), ""))


def _undone(snapshot: Snapshot, others: OtherThreads) -> str:
    """Undo what the trials on other numbers have changed, and say what that was."""
    changes = [x for x in snapshot.changes() if not others.may_have_made([x])]
    snapshot.undo([x for x in changes if snapshot.can_undo([x])])
    return f"changes {snapshot.name(changes[0])!r}" if changes else ""


def _is_alike(change: Change, is_smooth: bool) -> bool:
    """Tell whether a change is too slight to be worth a probe in every batch.

    A weight that is lent in place of a like one is. So is a number that rises or falls, once the
    operation `is_smooth`: it has no thresholds, and several probes have found the same for it.
    """
    place, old, new = change
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        are_real = {type(old), type(new)} <= {Tensor, nn.Parameter}
        return are_real and _traits(old) == _traits(new)
    if type(old) in (int, float) and type(new) is type(old):
        return is_smooth and bool(np.sign(old) == np.sign(new))  # type: ignore[call-overload]
    return is_smooth and isinstance(place.holder, np.ndarray)


_traits = attrgetter("shape", "dtype", "device", "requires_grad")

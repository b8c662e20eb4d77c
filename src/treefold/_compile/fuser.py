"""Run a plan's steps through compiled code where there is some, or say once why there is none."""

import threading
import warnings
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from treefold._compile.watch import Branch, Replay, Unfusable, Unknown
from treefold._ir.signature import Batch, Signature, Traceable
from treefold._plan.plan import Plan
from treefold._ragged.arrays import ranges
from treefold._run.executor import Execution
from treefold._state.dry_run import dry_run
from treefold._torch.host import HOST
from treefold._torch.internals import is_profiling, versions

if TYPE_CHECKING:
    from treefold._compile.program import Program
    from treefold._compile.walk import Bound

_MAX_VARIANTS, _MAX_OPERATIONS = 8, 1024
_lock = threading.RLock()
_programs: dict[Hashable, "Program"] = {}
"""By variant, so that copies of a model share their code."""


@dataclass
class _Operation:
    sample: Batch
    levels: tuple[int, ...]
    variants: Branch = field(default_factory=Branch)
    count: int = 0
    refused: bool = False


class Fuser:
    """What one model has learned of its operations. A copy of the model starts afresh."""

    def __init__(self) -> None:
        self._operations: dict[Hashable, _Operation] = {}
        self._warned: set[str] = set()
        self._has_kernels: bool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fuser, ()

    def __call__(self, execution: Execution) -> None:
        """Run all the steps. A kind is looked at when its first step has its arguments."""
        table = execution.table
        bound: dict[int, Bound | None] = {}
        for start, stop in _stretches(table.kinds):
            kinds, firsts = np.unique(table.kinds[start:stop], return_index=True)
            for first, kind in sorted(zip((firsts + start).tolist(), kinds.tolist(), strict=True)):
                if self._needs_sample(execution, kind):
                    self._run(execution, range(start, first), bound)
                    start = first
                bound[kind] = self._bind(execution, kind, first)
            self._run(execution, range(start, stop), bound)

    def _run(self, execution: Execution, steps: range, bound: dict[int, "Bound | None"]) -> None:
        table = execution.table
        kinds = table.kinds[steps.start : steps.stop]
        is_fused = np.zeros(len(execution.plan.kinds), np.bool_)
        is_fused[[kind for kind, x in bound.items() if x]] = True
        flags = is_fused[kinds] & table.is_plain[steps.start : steps.stop]
        cuts = [0, *((flags[1:] != flags[:-1]).nonzero()[0] + 1).tolist(), len(steps)]
        for start, stop in zip(cuts, cuts[1:] if steps else (), strict=False):
            if flags[start]:
                own: Any = {
                    x: bound[x] for x in np.bincount(kinds[start:stop]).nonzero()[0].tolist()
                }
                self._walk(execution, steps[start:stop], own)
            else:
                execution.run(steps[start:stop])

    def _walk(self, execution: Execution, steps: range, bound: dict[int, "Bound"]) -> None:
        from treefold._compile.walk import Walk

        walk, signatures = Walk(execution.plan, steps, bound), execution.signatures
        names = is_profiling() and ", ".join(dict.fromkeys(signatures[x].name for x in bound))
        with torch.profiler.record_function(names) if names else nullcontext():
            stop = walk.forward(bound, execution.buffers)
        if stop == steps.stop:
            return execution.ran(steps, walk.columns, walk)
        # Torch raises for the fault, and names its example. Earlier rows may have been used again.
        execution.run(range(stop if execution.plan.recycled else steps.start, steps.stop))

    def _key(self, execution: Execution, kind: int) -> tuple[Any, Traceable | None]:
        if kind not in execution.memo:
            signature = execution.signatures[kind]
            varies = any(x.type.varies for x in signature.arguments + signature.results)
            traceable = None if varies else signature.traceable()
            levels = traceable and _levels(execution.plan, kind)
            key = traceable and (traceable.key, levels, signature.arguments, signature.mode)
            execution.memo[kind] = key, traceable
        found: tuple[Any, Traceable | None] = execution.memo[kind]
        return found

    def _needs_sample(self, execution: Execution, kind: int) -> bool:
        key, traceable = self._key(execution, kind)
        return traceable is not None and key not in self._operations

    def _bind(self, execution: Execution, kind: int, first: int) -> "Bound | None":
        from treefold._compile.vetting import BadSample
        from treefold._compile.walk import bind

        (key, traceable), signature = self._key(execution, kind), execution.signatures[kind]
        if traceable is None:
            return None
        if key not in self._operations:
            if len(self._operations) >= _MAX_OPERATIONS:
                self._operations.clear()
            self._operations[key] = _Operation(execution.sample(first), key[1])
        if (operation := self._operations[key]).refused:
            return None
        try:
            with signature.mode.entered():
                program, weights = _find(operation, signature, traceable)
            # Packing the weights serves all the rounds of a batch.
            state = program, signature.mode.grad, *map(id, weights), *versions(weights)
            if state not in execution.kept:
                execution.kept[state] = bind(program, weights, signature.mode.grad)
            found: Bound = execution.kept[state]
            return found
        except BadSample:
            del self._operations[key]
            return None
        except Unfusable as error:
            reason = str(error)
        except Exception as error:
            reason = f"compiling it raised {error!r:.200}"
        operation.refused = True
        self.warn(f"{signature.name} is not fused, since {reason}")
        return None

    def has_kernels(self) -> bool:
        """Whether those for sizes that vary are there. The first call may compile them."""
        from treefold._compile import build

        if self._has_kernels is None:
            try:
                self._has_kernels = bool(build.kernels())
            except (Unfusable, OSError) as error:
                self._has_kernels = False
                self.warn(f"calls of different sizes are not fused, since {error}")
        return self._has_kernels

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{message}. It takes the default path.", stacklevel=2)


def _stretches(kinds: Any) -> list[tuple[int, int]]:
    """The shortest runs of steps that share no kind, so that backward enters only what it must."""
    steps = np.arange(len(kinds))
    last = np.zeros(kinds.max(initial=0) + 1, np.int64)
    last[kinds] = steps
    stops = ((np.maximum.accumulate(last[kinds]) == steps).nonzero()[0] + 1).tolist()
    return list(zip([0, *stops], stops, strict=False))


def _levels(plan: Plan, kind: int) -> tuple[int, ...]:
    """A number from 1 for each list: the same for those with equal offsets, as `h` and `c` have."""
    if not (lists := plan.kinds[kind].lists) or (table := plan.table) is None:
        return ()
    steps = (table.kinds == kind).nonzero()[0]
    sizes = table.calls[steps + 1] - table.calls[steps] + 1
    starts = [table.list_starts[table.lists[steps] + place] for place in range(lists)]
    offsets = [plan.indices[ranges(x, sizes)].tobytes() for x in starts]
    return tuple(list(dict.fromkeys(offsets)).index(x) + 1 for x in offsets)


def _find(
    operation: _Operation, signature: Signature, traceable: Traceable
) -> tuple["Program", Sequence[Tensor]]:
    """The compiled form of what the operation does now, and the weights that it uses."""
    sample = operation.sample
    if signature.mode.autocast:
        raise Unfusable("it runs under autocast")
    for learn in (False, True):
        if learn:
            _learn(operation, signature, traceable)
        with suppress(Unknown):
            with Replay([*sample.tensors, *sample.offsets], operation.variants) as replay:
                results = traceable.run(sample)
            replay.finish(results)
            return replay.branch.compiled, replay.weights
    raise Unfusable("its torch calls differ from one call to the next")


def _learn(operation: _Operation, signature: Signature, traceable: Traceable) -> None:
    from treefold._compile.program import Program
    from treefold._compile.vetting import require_agreement, vet

    operation.count += 1
    if operation.count > _MAX_VARIANTS:
        raise Unfusable("a number or flag that it reads keeps changing")
    sample, levels = operation.sample, operation.levels
    with _lock, dry_run(HOST):
        watch = vet(traceable.run, sample, signature, traceable.is_for_one)
        key: Any = signature.arguments, signature.results, signature.mode, levels, *watch.calls
        if traceable.is_for_one:  # whose code may hold tensors that follow from its sizes
            key = (*key, traceable.key)
        if key not in _programs:
            with signature.mode._replace(inference=False).entered():
                program = Program(traceable.run, signature, sample, watch.weights, levels)
                require_agreement(program, signature, watch.weights)
            _programs[key] = program
    watch.add_to(operation.variants).compiled = _programs[key]

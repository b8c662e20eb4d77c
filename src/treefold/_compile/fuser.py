"""Run a plan's steps through compiled code where there is some, or say once why there is none."""

import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from treefold._compile.call_log import CallReplay, CallTree, UnseenCall, describe_weight
from treefold._compile.errors import BadSample, Unfusable
from treefold._device.transfers import HOST
from treefold._ir.signature import Batch, Signature, Traceable
from treefold._plan.plan import Plan
from treefold._ragged.arrays import Ints, ranges
from treefold._run.executor import Execution, Rule
from treefold._state.dry_run import dry_run
from treefold._torch.internals import is_profiling, versions
from treefold._torch.mode import current_mode

if TYPE_CHECKING:
    from treefold._compile.program import Program
    from treefold._compile.walk import Bound

_Found = tuple["Program", Sequence[Tensor]]
_MAX_VARIANTS, _MAX_OPERATIONS = 8, 1024
_lock = threading.RLock()
_programs: dict[Hashable, "Program"] = {}
"""Opaque operations' programs by their torch calls, so that copies of a model share them."""


@dataclass
class _Operation:
    sample: Batch
    levels: tuple[int, ...]
    calls: CallTree = field(default_factory=CallTree)
    programs: dict[Hashable, "Program"] = field(default_factory=dict)
    """One for each variant: a leaf of `calls`, or for a trace a description of its weights."""
    count: int = 0
    refused: bool = False


class Fuser:
    """What one model has learned of its operations. A copy of the model starts afresh."""

    def __init__(self) -> None:
        self._operations: dict[Hashable, _Operation] = {}
        self._warned: set[str] = set()
        self._has_kernels: bool | None = None

    def __reduce__(self) -> tuple[type["Fuser"], tuple[()]]:
        return Fuser, ()

    def __call__(self, execution: Execution) -> None:
        """Run all the steps. A kind is looked at when its first step has its arguments."""
        table = execution.table
        bound: dict[int, Bound | None] = {}
        for start, stop in _stretches(table.step_types):
            step_types, firsts = np.unique(table.step_types[start:stop], return_index=True)
            for first, step_type in sorted(
                zip((firsts + start).tolist(), step_types.tolist(), strict=True)
            ):
                key, traceable = _key(execution, step_type)
                if traceable and key not in self._operations:  # its sample needs the steps before
                    self._run(execution, range(start, first), bound)
                    start = first
                bound[step_type] = self._bind(execution, step_type, first)
            self._run(execution, range(start, stop), bound)

    def _run(self, execution: Execution, steps: range, bound: dict[int, "Bound | None"]) -> None:
        table = execution.table
        step_types = table.step_types[steps.start : steps.stop]
        is_fused = np.zeros(len(execution.plan.step_types), np.bool_)
        is_fused[[step_type for step_type, x in bound.items() if x]] = True
        flags = is_fused[step_types] & table.is_plain[steps.start : steps.stop]
        cuts = [0, *((flags[1:] != flags[:-1]).nonzero()[0] + 1).tolist(), len(steps)]
        for start, stop in pairwise(cuts if steps else ()):
            if flags[start]:
                used = np.bincount(step_types[start:stop]).nonzero()[0].tolist()
                own = {step_type: x for step_type in used if (x := bound[step_type])}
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

    def _bind(self, execution: Execution, step_type: int, first: int) -> "Bound | None":
        """Return a kind's program with today's weights, or None if it takes the default path."""
        from treefold._compile.walk import bind

        (key, traceable), signature = _key(execution, step_type), execution.signatures[step_type]
        if traceable is None:
            return None
        if key not in self._operations:
            if len(self._operations) >= _MAX_OPERATIONS:
                self._operations.clear()
            levels = _levels(execution.plan, step_type)
            self._operations[key] = _Operation(execution.sample(first), levels)
        if (operation := self._operations[key]).refused:
            return None
        try:
            if signature.mode.autocast:
                raise Unfusable("it runs under autocast")
            find = _for_opaque if traceable.weights is None else _for_trace
            with signature.mode.entered():
                program, weights = find(operation, signature, traceable)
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

    def kernel_for(self, rule: Rule) -> Rule:
        """Return the kernel that replaces a rule for sizes that vary, or else the rule."""
        from treefold._compile.kernels import KERNELS  # which loads the compiler

        kernel = KERNELS.get(id(rule))
        suits = kernel and not current_mode().autocast and self._builds_kernels()
        return kernel if suits else rule  # type: ignore[return-value]

    def _builds_kernels(self) -> bool:
        from treefold._compile import build

        if self._has_kernels is None:
            try:
                self._has_kernels = bool(build.kernels())
            except (Unfusable, OSError) as error:
                self._has_kernels = False
                self.warn(f"calls of different sizes are not fused, since {error}")
        return self._has_kernels

    def warn(self, message: str) -> None:
        """Warn that something is not compiled, unless this model has given that message before."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{message}. It takes the default path.", stacklevel=2)


def _key(execution: Execution, step_type: int) -> tuple[Hashable, Traceable | None]:
    """Return what identifies a kind's operation in every batch, and its computation, if any."""
    if step_type not in execution.memo:
        signature = execution.signatures[step_type]
        varies = any(x.type.varies for x in signature.arguments + signature.results)
        traceable = None if varies else signature.traceable()
        levels = traceable and _levels(execution.plan, step_type)
        key = traceable and (traceable.key, levels, signature.arguments, signature.mode)
        execution.memo[step_type] = key, traceable
    found: tuple[Hashable, Traceable | None] = execution.memo[step_type]
    return found


def _stretches(step_types: Ints) -> list[tuple[int, int]]:
    """Cut the steps into the shortest runs that share no kind, so backward can skip a run."""
    steps = np.arange(len(step_types))
    last = np.zeros(step_types.max(initial=0) + 1, np.int64)
    last[step_types] = steps
    stops = ((np.maximum.accumulate(last[step_types]) == steps).nonzero()[0] + 1).tolist()
    return list(pairwise([0, *stops]))


def _levels(plan: Plan, step_type: int) -> tuple[int, ...]:
    """Number a kind's lists from 1. Lists with equal offsets, as `h` and `c`, share a number."""
    if not (lists := plan.step_types[step_type].lists) or (table := plan.table) is None:
        return ()
    steps = (table.step_types == step_type).nonzero()[0]
    sizes = table.calls[steps + 1] - table.calls[steps] + 1
    starts = [table.list_starts[table.lists[steps] + place] for place in range(lists)]
    offsets = [plan.indices[ranges(x, sizes)].tobytes() for x in starts]
    return tuple(list(dict.fromkeys(offsets)).index(x) + 1 for x in offsets)


def _for_trace(operation: _Operation, signature: Signature, traceable: Traceable) -> _Found:
    """Return a trace's program and weights. Its guards have held, so only weights can differ."""
    from treefold._compile.vetting import run_sample

    given = traceable.weights or ()
    ids, weights = list(map(id, given)), list({id(x): x for x in given}.values())
    variant = *map(ids.index, ids), *map(describe_weight, weights)
    if variant not in operation.programs:
        with _new_variant(operation):
            try:
                operation.programs[variant] = _compile(operation, signature, traceable, weights)
            except Exception:
                run_sample(traceable.run, operation.sample)  # a bad index is no reason to give up
                raise
    return operation.programs[variant], weights


def _for_opaque(operation: _Operation, signature: Signature, traceable: Traceable) -> _Found:
    """Return the program for the torch calls that an operation makes now, and its weights."""
    from treefold._compile.vetting import vet

    sample, levels, run = operation.sample, operation.levels, traceable.run
    for is_miss in (False, True):
        if is_miss:
            with _new_variant(operation):
                log = vet(run, sample, signature)
                key = signature.arguments, signature.results, signature.mode, levels, *log.calls
                if key not in _programs:
                    _programs[key] = _compile(operation, signature, traceable, log.weights)
                operation.programs[log.add_to(operation.calls)] = _programs[key]
        with suppress(UnseenCall):
            with CallReplay([*sample.tensors, *sample.offsets], operation.calls) as replay:
                results = run(sample)
            replay.finish(results)
            program = operation.programs[replay.branch]
            signature.states[:] = program.stages.states
            return program, replay.weights
    raise Unfusable("its torch calls differ from one call to the next")


def _compile(
    operation: _Operation, signature: Signature, traceable: Traceable, weights: Sequence[Tensor]
) -> "Program":
    from treefold._compile.program import Program
    from treefold._compile.vetting import require_agreement

    with signature.mode._replace(inference=False).entered():
        program = Program(traceable.run, signature, operation.sample, weights, operation.levels)
        require_agreement(program, signature, weights)
    return program


@contextmanager
def _new_variant(operation: _Operation) -> Iterator[None]:
    """Count a cache miss, and undo the random draws of the block that compiles for it."""
    operation.count += 1
    if operation.count > _MAX_VARIANTS:
        raise Unfusable("a number or flag that it reads keeps changing")
    with _lock, dry_run(HOST):
        yield

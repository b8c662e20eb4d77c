"""Run a model's steps through compiled code where there is some, and count towards having it."""

import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treefold._compile.call_log import CallReplay, CallTree, UnseenCall, describe_weight
from treefold._compile.errors import BadSample, Unfusable
from treefold._compile.timetable import Pending, Timetable
from treefold._device.generators import private_generators
from treefold._device.transfers import HOST
from treefold._ir.signature import Batch, Reads, Signature, Traceable
from treefold._plan.plan import Plan
from treefold._ragged.arrays import Ints, ranges
from treefold._ragged.sizes import Shapes
from treefold._run.execution import Execution
from treefold._run.products import ForSpeed
from treefold._state.dry_run import dry_run
from treefold._torch.frames import warn
from treefold._torch.internals import (
    dispatch_mode_count,
    function_mode_count,
    function_modes,
    is_plain_eager,
    is_profiling,
    versions,
)
from treefold._torch.modules import before_module_calls, has_global_hooks, has_hooks
from treefold._trace.cost import Run
from treefold._trace.nodes import Values
from treefold._trace.trace import Kernels, Trace
from treefold._tuning import thresholds

if TYPE_CHECKING:
    from treefold._compile.program import Program
    from treefold._compile.traces.loops import LoopTier
    from treefold._compile.traces.tiers import TraceTier
    from treefold._compile.walk import Bound

_Found = tuple["Program", Sequence[Tensor]]
_MAX_VARIANTS, _MAX_OPERATIONS = 8, 1024
# Seconds in torch, with backward.
_STEP, _CALL, _NODE, _NUMBER, _MULTIPLICATION = 1.5e-4, 4e-6, 2e-5, 1e-9, 4e-11
_STEPS_PER_CHECK, _CALLS_PER_STEP = (10, 6), 64  # without gradients and with them
_MAX_MISSES = 16  # plans in a row for which nothing is compiled, or on its way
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
    pending: dict["Program", Pending] = field(default_factory=dict)
    """The programs that are being compiled. They are then `ready`."""
    ready: set["Program"] = field(default_factory=set)
    replays: weakref.WeakKeyDictionary[Reads, "_Replay"] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    refused: bool = False


class _Replay(NamedTuple):
    """What an opaque operation's Python has shown. It holds while all that it reads is the same."""

    program: "Program"
    weights: Sequence[Tensor]
    traits: list[Hashable]


class Fuser:
    """What one model has learned of its operations. A copy of the model starts afresh.

    If it `is_asked` for, it compiles at once, and says what it cannot compile.
    """

    def __init__(self, is_asked: bool) -> None:
        self._operations: dict[Hashable, _Operation] = {}
        self._tiers = weakref.WeakKeyDictionary[Trace, "TraceTier"]()
        self._loops = weakref.WeakKeyDictionary[Trace, "LoopTier"]()
        self._warned: set[str] = set()
        self._is_asked, self._timetable = is_asked, Timetable(is_asked)
        self._has_retraced = threading.Event()  # which costs more than torch alone would
        self._walkable = self._misses = 0  # steps, and plans

    def __reduce__(self) -> tuple[type["Fuser"], tuple[bool]]:
        return Fuser, (self._is_asked,)

    @property
    def walks(self) -> bool:
        """Whether plans are to have a table, which costs a little if nothing is compiled."""
        is_wanted = self._misses < _MAX_MISSES and self._timetable.has_run_long(self._walkable)
        return self._is_asked or (is_wanted and not self._has_retraced.is_set())

    def kernels(self, kept: dict[object, Any]) -> Kernels:
        return partial(self._run_trace, kept)

    @property
    def may_scan(self) -> bool:
        return self._timetable.has_run_long() and _is_unwatched()

    def scan(
        self,
        trace: Trace,
        values: Values,
        sizes: tuple[float, ...],
        states: Sequence[int | None],
        lengths: Ints,
    ) -> list[tuple[Tensor, Ints]] | None:
        from treefold._compile.traces.loops import LoopTier

        with _lock:
            if trace not in self._loops:
                self._loops[trace] = LoopTier(trace, self._timetable)
            return self._loops[trace].run(values, sizes, states, lengths)

    def _run_trace(
        self,
        kept: dict[object, Any],
        trace: Trace,
        values: Values,
        shapes: Sequence[Shapes],
        count: int,
        run: Run,
    ) -> bool | None:
        timetable = self._timetable
        timetable.seconds += _seconds_in_torch(trace, shapes, count)
        if len(trace.nodes) < thresholds.kernel_nodes or not _is_unwatched():
            return False
        if (tier := self._tiers.get(trace)) is None:
            if not timetable.has_run_long(share=0.5):  # the sizes until then say what may vary
                return None
            from treefold._compile.traces.tiers import TraceTier  # which loads the compiler

            tier = self._tiers[trace] = TraceTier(trace, timetable, self._refuse)
        return tier.run(trace, values, shapes, count, run, kept)

    def __call__(self, execution: Execution) -> None:
        """Run all the steps. A kind is looked at when its first step has its arguments."""
        plan = execution.plan
        self._timetable.seconds += _STEP * len(plan.steps) + _CALL * len(plan.order)
        if plan.table is None or not (self.walks and (self._is_asked or _is_unwatched())):
            if 2 * sum(map(_may_walk, execution.signatures)) >= len(execution.signatures):
                self._walkable += len(plan.steps)
            return execution.run(range(len(plan.steps)))
        if not self._timetable.is_eager and _is_too_small(execution):
            return execution.run(range(len(plan.steps)))
        self._misses += 1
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
        return None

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

        signatures = execution.signatures
        walk = Walk(execution.plan, steps, bound, signatures, self._has_retraced.set)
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
            execution.in_kernels.add(step_type)
            return None
        if key not in self._operations:
            if len(self._operations) >= _MAX_OPERATIONS:
                self._operations.clear()
            levels = _levels(execution.plan, step_type)
            self._operations[key] = _Operation(execution.sample(first), levels)
        if (operation := self._operations[key]).refused:
            execution.in_kernels.add(step_type)
            self._misses *= traceable.weights is None
            return None
        self._misses = 0
        try:
            if signature.mode.autocast:
                raise Unfusable("it runs under autocast")
            find = _for_opaque if traceable.weights is None else _for_trace
            with signature.mode.entered(), _avoiding_hooks(traceable):
                program, weights = find(operation, signature, traceable)
                if not (
                    program in operation.ready
                    or self._finish(operation, program, signature, weights)
                ):
                    return None
            if program.stages.drawn and not self._is_asked:
                raise Unfusable("it would draw its random numbers in another order")
            # Packing the weights serves all the rounds of a batch.
            state = program, signature.mode.grad, *map(id, weights), *versions(weights)
            if state not in execution.kept:
                execution.kept[state] = bind(program, weights, signature.mode.grad)
            found: Bound = execution.kept[state]
            return found
        except _Hooked:
            self.warn(f"{signature.name} is not fused while a module that it calls has hooks")
            return None
        except BadSample:
            del self._operations[key]
            return None
        except Exception as error:
            operation.refused = True
            execution.in_kernels.add(step_type)
            if traceable.weights is None:  # a trace may yet have kernels
                self._refuse(signature.name, error)
            return None

    def _finish(
        self,
        operation: _Operation,
        program: "Program",
        signature: Signature,
        weights: Sequence[Tensor],
    ) -> bool:
        """Start to compile a program, and load and check it when that is due. Tell if it is."""
        from treefold._compile.vetting import require_agreement

        if program.stages.drawn and not self._is_asked:
            return True
        with _lock:
            if program not in operation.pending:
                source = program.source
                operation.pending[program] = self._timetable.start(
                    source.text, signature.name, source.size
                )
            if not (library := self._timetable.library(operation.pending[program])):
                return False
            if not program.is_checked:
                with dry_run(HOST), signature.mode._replace(inference=False).entered():
                    program.load(library)
                    require_agreement(program, signature, weights)
                program.is_checked, program.gradients = True, []
            operation.ready.add(program)
            del operation.pending[program]
        return True

    def _refuse(self, name: str, error: Exception) -> None:
        reason = error if type(error) is Unfusable else f"compiling it raised {error!r:.200}"
        self.warn(f"{name} is not fused, since {reason}")

    def warn(self, message: str) -> None:
        """Warn once that something is not compiled, if the user has asked for that."""
        if self._is_asked and message not in self._warned:
            self._warned.add(message)
            warn(f"{message}. It takes the default path.")


class _Hooked(BaseException):
    """An operation calls a module that has hooks. Its own `except` must not see this."""


@contextmanager
def _avoiding_hooks(traceable: Traceable) -> Iterator[None]:
    """Stop the block before it calls a module with hooks, which compiled code would not run."""
    thread = threading.get_ident()

    def on_call(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread and has_hooks(module):
            raise _Hooked

    if traceable.weights is None and has_global_hooks():
        raise _Hooked
    is_opaque = traceable.weights is None
    with before_module_calls(on_call) if is_opaque else nullcontext():
        yield


def _is_unwatched() -> bool:
    """Tell whether no mode, cast or check would miss the calls that compiled code leaves out."""
    if function_mode_count() and not all(isinstance(x, ForSpeed) for x in function_modes()):
        return False
    modes = dispatch_mode_count()
    is_seen = modes and modes > bool(private_generators())  # which watch only for draws
    return is_plain_eager() and not (is_seen or torch.is_anomaly_enabled())


def _may_walk(signature: Signature) -> bool:
    """Tell whether a signature is of the user's code, and has the same sizes in all its calls."""
    is_own = signature.kind.is_for_batch or (signature.trace and not signature.kind.is_torch_call)
    return bool(is_own) and not signature.is_across


def _key(execution: Execution, step_type: int) -> tuple[Hashable, Traceable | None]:
    """Return what identifies a kind's operation in every batch, and its computation, if any."""
    if step_type not in execution.memo:
        signature = execution.signatures[step_type]
        varies = any(x.type.varies for x in signature.arguments + signature.results)
        traceable = None if varies else signature.traceable()
        levels = traceable and _levels(execution.plan, step_type)
        key = traceable and (traceable.key, levels, *_circumstances(signature))
        execution.memo[step_type] = key, traceable
    found: tuple[Hashable, Traceable | None] = execution.memo[step_type]
    return found


def _circumstances(signature: Signature) -> tuple[Hashable, ...]:
    """Return what a program assumes besides its code. Its own constants have the default dtype."""
    return signature.arguments, signature.mode, torch.get_default_dtype()


def _seconds_in_torch(trace: Trace, shapes: Sequence[Shapes], count: int) -> float:
    fixed = _STEP + _NODE * trace.operators + _CALL * count
    each = _NUMBER * trace.size + _MULTIPLICATION * trace.work
    return fixed + each * trace.samples_in(shapes)


def _is_too_small(execution: Execution) -> bool:
    """Tell whether checking the Python of a plan's operations takes longer than walking saves."""
    plan, signatures = execution.plan, execution.signatures
    used = set(execution.table.step_types.tolist())
    opaque = [_key(execution, i)[1] for i in used if signatures[i].trace is None]
    each = _STEPS_PER_CHECK[any(x.mode.grad for x in signatures)]
    checks = sum(1 if x and x.reads else each for x in opaque)
    return len(plan.steps) + len(plan.order) // _CALLS_PER_STEP < checks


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
    reads = traceable.reads
    known = operation.replays.get(reads) if reads else None
    if known is None or known.traits != list(map(describe_weight, known.weights)):
        known = _replay(operation, signature, traceable)
        if reads and {*map(id, known.weights)} <= {*map(id, reads.tensors())}:
            operation.replays[reads] = known
    signature.states[:] = known.program.stages.states
    return known.program, known.weights


def _replay(operation: _Operation, signature: Signature, traceable: Traceable) -> _Replay:
    from treefold._compile.vetting import vet

    sample, levels, run = operation.sample, operation.levels, traceable.run
    for is_miss in (False, True):
        if is_miss:
            with _new_variant(operation):
                log = vet(run, sample, signature)
                key = *_circumstances(signature), signature.results, levels, *log.calls
                if key not in _programs:
                    _programs[key] = _compile(operation, signature, traceable, log.weights)
                operation.programs[log.add_to(operation.calls)] = _programs[key]
        with suppress(UnseenCall):
            with CallReplay([*sample.tensors, *sample.offsets], operation.calls) as replay:
                results = run(sample)
            replay.finish(results)
            traits = list(map(describe_weight, replay.weights))
            return _Replay(operation.programs[replay.branch], replay.weights, traits)
    raise Unfusable("its torch calls differ from one call to the next")


def _compile(
    operation: _Operation, signature: Signature, traceable: Traceable, weights: Sequence[Tensor]
) -> "Program":
    from treefold._compile.program import Program

    with signature.mode._replace(inference=False).entered():
        return Program(traceable.run, signature, operation.sample, weights, operation.levels)


@contextmanager
def _new_variant(operation: _Operation) -> Iterator[None]:
    """Refuse one cache miss too many, and undo the draws of the block that compiles for it."""
    if len(operation.programs) >= _MAX_VARIANTS:
        raise Unfusable("a number or flag that it reads keeps changing")
    with _lock, dry_run(HOST):
        yield

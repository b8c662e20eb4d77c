"""The kind of a call to code for one example: a torch function, or one marked with `td.traced`.

Each set of sizes has a signature, which is cheap to make. The planner lets the signatures that
have one trace share a step.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import repeat, zip_longest
from typing import NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treefold._device.transfers import HOST
from treefold._ir.containers import leaves
from treefold._ir.outcome import SINGLY, TRACE, ChangedOutcome, Outcome, StaleOperation
from treefold._ir.outline import Outline
from treefold._ir.pattern import Details, sizes_in, with_details
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType
from treefold._ir.signature import Batch, Signature, Traceable
from treefold._ir.structure import Structure, build, on_devices
from treefold._ir.values import Setting
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.kind import NOTHING, CallKind, Guard, Recorded
from treefold._ops.memory import Memory
from treefold._ops.namespace import Namespace
from treefold._ops.objects import call_flattened
from treefold._ops.probe import Prober, effects_of
from treefold._ops.samples import counting, filler, owner_of
from treefold._ops.target import Target, identity
from treefold._ops.traces import TracedFunctions, Traces, Version, new_signature
from treefold._ragged.arrays import Ints
from treefold._ragged.forecast import Request
from treefold._ragged.jagged import Jagged, as_jagged
from treefold._ragged.ragged import as_group, is_group
from treefold._run.tally import Tally
from treefold._state.dry_run import DryRun, dry_run
from treefold._state.effects import Limits, Refused
from treefold._torch.calls import Func
from treefold._torch.facts import facts
from treefold._torch.frames import users_line
from treefold._torch.mode import Mode
from treefold._torch.modules import (
    caches_parametrizations,
    has_global_hooks,
    has_hooks,
    is_training,
)
from treefold._torch.settings import process_flags
from treefold._torch.symbols import SYMBOLIC
from treefold._trace.graph import NeedsNumbers
from treefold._trace.prelude import Admitted, run_prelude
from treefold._trace.trace import Alias, Kernels, Sizes, Trace
from treefold._trace.vectorise import run_batched
from treefold._tuning import thresholds

_MAX_TRACES = 24  # of one function
MAX_BRANCHES = 3  # further traces of one kind, for calls whose values take other ways
_OF_MARKED = Limits(reads=256, reads_in_loop=8)
MAX_REPEATED_WORK = 2**21  # multiplications, which take as long as recording a few calls
_OF_UNMARKED = Limits(
    work_before_read=MAX_REPEATED_WORK,
    reads=32,
    torch_calls=5000,
    idle_calls=20_000,
    reads_in_loop=3,
    indexing_in_loop=16,
    recursion=False,
)
_RESIZED = Reason(Cause.RESIZED, "is given a shared tensor whose size keeps changing")
_FEW_STRINGS = 4  # which are options, and not data


class TracedKind(CallKind):
    """One batch's calls of a function that differ only in sizes.

    `extra` is whatever else parts its calls from others with the same pattern. `is_automatic` says
    that nobody has marked the function, so that it is traced only where that is likely to pay.
    """

    alias: Alias | None = None
    _without_code: "Self | None" = None

    def __init__(
        self,
        maker: "Kinds",
        target: Target,
        pattern: Structure,
        mode: Mode,
        extra: Hashable = (),
        is_automatic: bool = False,
    ) -> None:
        super().__init__(target, pattern, mode, maker.namespace.title)
        version = maker.version_of(target) if target.is_traced else None
        extra = (
            (extra, is_automatic, has_global_hooks(), caches_parametrizations()) if version else ()
        )
        store, details = version.traces if version else None, (maker.circumstances, extra)
        memory: Memory[Traces] = Memory(target, pattern, mode, *details, store=store)
        known = memory.recall()
        is_resized = not known and is_automatic and maker.note_sizes(self.shared)
        traces = known or Traces()
        if not (known or is_resized):
            memory.remember(traces)
        self.traces, self._version, self._setting = traces, version, maker.setting
        self.is_automatic, self.limits = is_automatic, _OF_UNMARKED if is_automatic else _OF_MARKED
        self.outline = next((x for x in self.statics[:1] if type(x) is Outline), None)
        self.is_torch_call = self.has_widths = target.is_torch_call
        self.has_obstacles = self.has_initialised_weights = False
        self.failure = _RESIZED if is_resized else None
        """Why a traced function is not to be tried in this batch, as when it raises by itself."""
        self.effect = ""
        """What it did besides returning a value, when it was last tried in this batch."""
        self.weight_sizes = [x.numel() for x in self.shared if not is_lazy(x)]
        if version and not version.obstacle:
            self.guard = Guard(version.snapshot, True, maker.namespace.is_exposed)
        elif not version and facts(target.function).follows_settings:
            self.guard = Guard(None, has_settings=True)

    @property
    def function(self) -> Func:
        if not (self.outline and self._version):
            return self.target.function
        return partial(call_flattened, self.target.function, self._version.snapshot.reach.found)

    @property
    def device(self) -> torch.device:
        """The model's own device."""
        return self._setting.device

    @property
    def strings(self) -> tuple[str, ...]:
        """The strings that its calls have in common."""
        given = *self.statics, *(self.outline.constants() if self.outline else ())
        return tuple([x for x in given if type(x) is str])

    @property
    def version(self) -> Version:
        assert self._version is not None
        return self._version

    def own(self, known: Recorded) -> Signature[Self]:
        """Return this kind's copy of a signature that `traces` has given."""
        signature: Signature[Self] = known.copy()  # type: ignore[assignment]
        signature.kind, trace, obstacle = self, known.trace, known.obstacle
        signature.family = trace and (self, trace)
        if obstacle or (trace and trace.singly):
            self.has_obstacles = True
            if obstacle and not obstacle.line and obstacle.cause is not Cause.FIXED_SIZE:
                signature.obstacle = obstacle._replace(line=users_line())
        return signature

    @property
    def refusal(self) -> Reason | None:
        """Why no call of this traced function is worth trying, if so."""
        return self.failure or (self._version and self._version.obstacle) or self.traces.obstacle

    def has_effects(self, details: Details, rows: Sequence[Tensor]) -> bool:
        """Run a traced function as it is, to learn what it reads and whether it has an `effect`.

        A first call may only fill a cache or log a notice, so it takes two to give up.
        """
        if not (version := self._version):
            return False
        version.snapshot.add([x for x in self.statics if not isinstance(x, Tensor)])
        version.snapshot.add(self.outline.constants() if self.outline else ())
        structure, had_effect = with_details(self.pattern, details), bool(version.effect)
        clones = {id(x): x.detach().clone() for x in rows}
        copies = {id(x): as_group(clones[id(x)]) if is_group(x) else clones[id(x)] for x in rows}
        kwargs, *args = build(structure, (copies[id(x)] for x in rows))
        try:
            with self._dry_run() as seen:
                _, self.effect, _, torch_calls = effects_of(
                    partial(self.function, *args, **kwargs),
                    version.snapshot,
                    seen,
                    shared=self.shared,
                    arguments=[*args, *kwargs.values()],
                    is_for_one=True,
                    limits=self.limits,
                )
        finally:
            version.snapshot.add_initialised()
            self.guard.follow_snapshot()
        is_small = torch_calls < thresholds.traced_torch_calls and not self.is_region
        if self.is_automatic and is_small and not self.effect:
            raise Refused(Reason(Cause.LITTLE_WORK, "makes hardly any torch calls"))
        version.effect = self.effect or version.effect
        if self.effect and had_effect:
            self.traces.give_up(Reason(Cause.EFFECT, self.effect))
        return bool(self.effect)

    @contextmanager
    def _dry_run(self) -> Iterator[DryRun]:
        version = self._version
        modules = [*owner_of(self.target), *version.snapshot.reach.modules] if version else ()
        with (
            switched(recorder=None if version else INSIDE_OPERATION, setting=self._setting),
            switched(is_trying=self.is_automatic, is_in_region=self.is_region),
            dry_run(self._setting.device, modules) as seen,
            counting(self.mode).entered(),
        ):
            yield seen
        self.has_initialised_weights |= bool(seen.lazy)

    @contextmanager
    def probing(self) -> Iterator[DryRun]:
        """Open a block in which `traces` may run the function, which must have no effects."""
        before = [*self.traces.all, *self.traces.reading]
        try:
            with self._dry_run() as seen:
                yield seen
        finally:
            if self._version:
                self._version.tries.append(self.strings)
                for new in {*self.traces.all, *self.traces.reading}.difference(before):
                    new.constants[:] = map(seen.original, new.constants)
        self.traces.is_random |= seen.random
        # A size that it stores may be the very number that was there. As a symbol it is not.
        snapshot = self.guard.snapshot
        if stored := [x for x in snapshot.changes() if _has_symbol(x.new)]:
            snapshot.undo(stored)
            self.effect = f"changes {snapshot.name(stored[0])!r}"
            self.traces.give_up(Reason(Cause.EFFECT, self.effect))

    def why_not_traced(self, details: Details) -> Reason | None:
        """Return a reason not to try tracing a call of a traced function, if there is one."""
        assert self._version is not None
        if reason := self.refusal or self.traces.why_not(self, details):
            return reason
        if len(tries := self._version.tries) >= _MAX_TRACES:
            return string_that_varies(tries) or Reason(
                Cause.MANY_KINDS,
                f"has been traced {_MAX_TRACES} times, since its calls differ in lengths of lists, "
                "flags, ranks or tests of a size",
            )
        if caches_parametrizations():
            return Reason(Cause.OTHER, "is called under parametrize.cached")
        if has_global_hooks():
            return Reason(Cause.HOOKS, "is called under a global module hook")
        modules = [*self._version.snapshot.reach.modules, *self.statics]
        if any(isinstance(x, nn.Module) and has_hooks(x) for x in modules):
            return Reason(Cause.HOOKS, "has hooks")
        return None

    def signature(self, details: Details, outcome: Outcome) -> Signature[Self]:
        """Make the signature of a call whose outcome a weave has, tracing on filler if need be."""
        traces, is_traced, device = self.traces, self.target.is_traced, self._setting.device
        trace = traces.covering(details)
        if trace is None and (is_traced or not traces.why_not(self, details)):
            rows = [filler(x, device) for x in details if type(x) is RowType]
            with suppress(Exception, Refused, NeedsNumbers):
                has_effects = all(self.has_effects(details, rows) for _ in range(2))
                if not (has_effects or (is_traced and self.why_not_traced(details))):
                    with self.probing():
                        traces.add(self, details, rows, device)
            if self.effect:
                raise StaleOperation(self.name, self.effect)
            trace = traces.covering(details)
        results = trace and trace.results_for(sizes_in(details))
        if trace and results != on_devices(outcome.results, repeat(None)):
            trace = None
        return self.own(new_signature(self, details, outcome, trace))

    def admit(
        self,
        trace: Trace,
        arguments: Sequence[Jagged | None],
        sizes: Sequence[Sizes],
        kernels: Kernels | None = None,
    ) -> Admitted | None:
        """Run a trace's prelude on some calls, to find those that it holds for."""
        self.require_unchanged()
        device = next((x.device for x in arguments if x), self._setting.device)
        with nullcontext() if self.guard.holds() else self.guard.entered(), self.mode.entered():
            return run_prelude(trace, device, arguments, self.shared, sizes, self.alias, kernels)

    def run(self, signature: Recorded, batch: Batch) -> Sequence[Tensor | Jagged]:
        if not self.guard.holds():
            with self.guard.entered():
                return self.run(signature, batch)
        if self.shared:
            self.require_unchanged()
        trace: Trace | None = signature.trace
        outcome = signature.outcome
        if trace and (batch.sizes is not None or _needs_only_trace(signature)):
            sizes = signature.sizes if batch.sizes is None else batch.sizes
            arguments = list(map(as_jagged, batch.tensors))
            device = arguments[0].device if arguments else self._setting.device
            kernels = batch.kernels if self._version or self.is_torch_call else None
            return trace.run(batch.rows, device, arguments, self.shared, sizes, kernels, self.alias)
        outcome = outcome._replace(method=SINGLY) if outcome.method == TRACE else outcome
        with switched(recorder=None, setting=self._setting):
            results = run_batched(self.function, signature.structure, outcome, self.mode, batch)
        for x, type in zip(results, signature.types, strict=True):
            if x.shape[1:] != type.shape or x.dtype != type.dtype:
                raise ChangedOutcome(f"a call gave {RowType.of_rows(x)} where it had given {type}")
        return results

    def for_backward(self, signature: Recorded) -> Recorded:
        if not (self._version and _needs_only_trace(signature)):
            return super().for_backward(signature)
        new = signature.of_kind(self.without_code())
        if new.trace.returns_objects:
            new.trace = new.trace.without_objects
            new.outcome = new.outcome._replace(results=new.trace.results)
        return new

    def without_code(self) -> Self:
        """Return a copy that runs traces, and holds neither the function nor what that reads."""
        if self._version and not self._without_code:
            seen = self.guard.snapshot  # whose arrays a trace's constants may share memory with
            arrays = seen.of_arrays() if seen.reach.has_arrays else NOTHING
            new = self._without_code = self._apart_from_model(arrays)
            new.target, new.pattern, new.statics = Target(_no_code), CallKind.pattern, []
            new.traces, new.outline, new._version, new._for_backward = Traces(), None, None, None
        return self._without_code or self

    def requests(self, signature: Recorded, sizes: Ints) -> Iterable[Request]:
        return signature.trace.requests(sizes) if signature.trace else ()

    def carried(self, signature: Recorded) -> Sequence[int]:
        trace: Trace | None = signature.trace
        if signature.mode.grad or self._setting.device != HOST or not (trace and trace.carried):
            return ()
        return trace.carried.slots([x.type.numel for x in signature.arguments])

    def traceable(self, signature: Recorded) -> Traceable | None:
        is_usual = self.target.is_traced and signature.trace and not signature.outcome.overwrites
        if not (
            is_usual
            and not (signature.trace.prelude or signature.trace.differentiates)
            and signature.arguments
            and float not in signature.trace.kinds  # each value would need its own program
            and self.guard.holds()
        ):
            return None
        self.require_unchanged()
        trace, sizes = signature.trace, signature.sizes

        def run(batch: Batch) -> Sequence[Tensor]:
            given, device = list(map(as_jagged, batch.tensors)), batch.tensors[0].device
            results = replace(trace, carried=None).run(
                batch.rows, device, given, self.shared, sizes
            )
            return [x.rows.contiguous() for x in results]

        constants = [x for x in trace.constants if x is not None]
        return Traceable((trace, sizes), run, [*self.shared, *constants])


def _needs_only_trace(signature: Recorded) -> bool:
    return bool(signature.trace) and (signature.is_across or signature.outcome.method == TRACE)


def _no_code(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError("backward has kept only the traces of this function")


def covers(signature: Recorded, sizes: Ints) -> bool:
    """Tell whether a signature can run a step with these sizes, which another process planned."""
    if not (trace := signature.trace):
        return not isinstance(signature.kind, TracedKind)
    rows = set(map(tuple, sizes[:, : len(trace.kinds)].tolist()))
    typed = ([cls(x) for cls, x in zip(trace.kinds, row, strict=True)] for row in rows)
    return all(trace.check(row) is not None for row in typed)


def string_that_varies(calls: Collection[tuple[str, ...]]) -> Reason | None:
    """Return a reason that quotes a string, if most of these calls' kinds differ by one."""
    values = max(map(set, zip_longest(*calls, fillvalue="")), key=len, default=set())
    if len(values) <= max(len(calls) / 2, _FEW_STRINGS):
        return None
    what = f"is given a string that differs between examples, such as {max(values)!r:.40}"
    return Reason(Cause.ARGUMENT, what)


def _has_symbol(x: object) -> bool:
    return any(issubclass(type(leaf), SYMBOLIC) for leaf in leaves(x))


class Kinds:
    """What the kinds of one batch share. The batch runs under these function modes."""

    def __init__(
        self, namespace: Namespace, setting: Setting, function_modes: Sequence[object], tally: Tally
    ) -> None:
        self.namespace, self.setting, self._tally = namespace, setting, tally
        training = next(map(is_training, namespace.modules()), None)
        self.circumstances = setting, training, process_flags(), *map(type, function_modes)
        self.prober = Prober(namespace.learned.probes, self.circumstances, setting.device)
        self._functions = namespace.learned.of(TracedFunctions)
        self._functions.clock += 1
        self._versions: dict[Hashable, Version] = {}

    def note_sizes(self, shared: Sequence[Tensor]) -> bool:
        """Note a new kind's shared tensors, and tell whether their sizes keep changing."""
        return self._functions.note_sizes(shared, batch=self._tally)

    def version_of(self, target: Target) -> Version:
        """Return the version of a traced function for the present state of all that it reads."""
        last = self._versions.get(key := identity(target.function))
        if last is None or (not last.obstacle and last.snapshot.changes(bulk=False)):
            versions = self._functions.versions_of(target)
            last = self._versions[key] = versions.current(is_new_batch=last is None)
            self._tally.compared += last.snapshot.reach.bulk_cost
        return last

"""The signatures of code for one example: torch's functions, and those marked with `traced`.

A `Family` holds a batch's calls that differ only in sizes. Each set of sizes has a signature, which
is cheap to make, and the planner lets those with one trace share a step.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat, zip_longest
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from treefold._compile.fuser import Fuser
from treefold._ir.containers import leaves
from treefold._ir.outcome import AT_ONCE, SINGLY, TRACE, ChangedOutcome, Outcome, StaleOperation
from treefold._ir.rows import RowType
from treefold._ir.signature import Batch, Traceable, as_columns
from treefold._ir.structure import Static, Structure, build, on_devices
from treefold._ir.values import Setting
from treefold._ops.arguments import Key
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.forms import Case, Details, Form, structure_of_form
from treefold._ops.memory import Memory
from treefold._ops.namespace import Namespace
from treefold._ops.probe import effects_of
from treefold._ops.samples import filler, owner_of
from treefold._ops.signature import Recorded, Unchanged
from treefold._ops.surroundings import NONE, Surroundings
from treefold._ops.target import Target, identity
from treefold._ops.versions import Version, Versions
from treefold._ragged.forecast import Request
from treefold._ragged.jagged import as_jagged
from treefold._ragged.ragged import as_group, is_group
from treefold._state.dry_run import DryRun, dry_run
from treefold._torch.facts import facts
from treefold._torch.frames import users_line
from treefold._torch.internals import caches_parametrizations, has_global_hooks, has_hooks
from treefold._torch.mode import Mode, current_mode
from treefold._torch.symbols import SYMBOLIC
from treefold._trace.trace import Trace
from treefold._trace.vectorise import run_batched

_MAX_TRACED, _MAX_TRACES = 256, 24  # functions of a model, and traces of one
_FEW_STRINGS = 4  # which are options, and not data


class Families:
    """Those of one batch, which runs under these function modes."""

    def __init__(self, namespace: Namespace, setting: Setting, function_modes: list[Any]) -> None:
        self.namespace, self.setting = namespace, setting
        training = next((module.training for module in namespace.modules()), None)
        self.circumstances = setting, training, *map(type, function_modes)
        """What an outcome may depend on, besides the call."""
        self._versions: dict[Hashable, Version] = {}

    def add(self, target: Target, key: Key, mode: Mode, *extra: Hashable) -> "Family":
        traced = self.version_of(target) if target.traced else None
        extra = (*extra, has_global_hooks(), caches_parametrizations()) if traced else extra
        details = mode, self.circumstances, *extra
        memory = Memory(target, key, *details, store=traced.forms if traced else None)
        if (form := memory.recall()) is None:
            memory.remember(form := Form())
        return Family(self, target, key, mode, form, traced)

    def version_of(self, target: Target) -> Version:
        """That of a traced function, for the state in which all that it reads is now."""
        key, known = identity(target.function), self.namespace.cache.traced
        last = self._versions.get(key)
        if last is None or not (last.obstacle or not last.snapshot.changes(bulk=False)):
            if key not in known and len(known) >= _MAX_TRACED:
                del known[next(iter(known))]
            versions = known.setdefault(key, Versions(target))
            last = self._versions[key] = versions.current(is_new_batch=last is None)
        return last


class Family:
    def __init__(
        self,
        families: Families,
        target: Target,
        key: Key,
        mode: Mode,
        form: Form,
        traced: Version | None,
    ) -> None:
        self.target, self.key, self.mode, self.form = target, key, mode, form
        self.title, self.device, self._traced = (
            families.namespace.title,
            families.setting.device,
            traced,
        )
        self._setting = families.setting
        self.entries: dict[Details, Any] = {}
        """For the recorder."""
        self.has_obstacles = self.has_initialised_weights = False
        self.calls = 0
        """How many have taken the recorder's general path."""
        self.like: dict[Trace | None, Any] = {}
        """For the recorder, an entry with each trace."""
        self.outcomes: dict[Hashable, object] = {}
        """For the recorder, a token for each form of results and effects."""
        self.failure = ""
        """Why a traced function could not be run by itself, in this batch."""
        self.effect = ""
        """What it did besides returning a value, when it was last tried in this batch."""
        self._statics = _statics(key)
        self.strings = tuple([x for x in self._statics if type(x) is str])
        self._shared = [x for x in self._statics if isinstance(x, Tensor)]
        self.weight_size = sum([x.numel() for x in self._shared if not is_lazy(x)])
        self._unchanged = Unchanged(self._shared)
        self.surroundings = NONE
        if traced and not traced.obstacle:
            self.surroundings = Surroundings(traced.snapshot, True, families.namespace.is_exposed)
        elif not traced and facts(target.function).follows_settings:
            self.surroundings = Surroundings(None, has_settings=True)

    @property
    def is_refused(self) -> bool:
        """Whether no call of this traced function is worth trying."""
        return bool(self.form.obstacle or self.failure or (self._traced and self._traced.obstacle))

    def has_effects(self, details: Details, rows: Sequence[Tensor]) -> bool:
        """Run a traced function once as it is, which also shows what it reads. See `effect`.

        A first call may only fill a cache or log a notice, so it takes two to give up.
        """
        if not (traced := self._traced):
            return False
        traced.snapshot.add([x for x in self._statics if not isinstance(x, Tensor)])
        structure, had_effect = structure_of_form(self.key, details), bool(traced.effect)
        copies = {id(x): as_group(x.clone()) if is_group(x) else x.clone() for x in rows}
        kwargs, *args = build(structure, (copies[id(x)] for x in rows))
        try:
            with self._dry_run() as seen:
                _, self.effect, _ = effects_of(
                    lambda: self.target.function(*args, **kwargs),
                    traced.snapshot,
                    seen,
                    shared=self._shared,
                    arguments=[*args, *kwargs.values()],
                    is_for_one=True,
                )
        finally:
            traced.snapshot.add_initialised()
            self.surroundings.follow_snapshot()
        traced.effect = self.effect or traced.effect
        if self.effect and had_effect:
            self.form.give_up(self.effect)
        return bool(self.effect)

    @contextmanager
    def _dry_run(self) -> Iterator[DryRun]:
        traced = self._traced
        modules = [*owner_of(self.target), *traced.snapshot.reach.modules] if traced else ()
        with (
            switched(recorder=None if traced else INSIDE_OPERATION, setting=self._setting),
            dry_run(self.device, modules) as seen,
            self.mode._replace(inference=False).entered(),
        ):
            yield seen
        self.has_initialised_weights |= bool(seen.lazy)

    @contextmanager
    def probing(self) -> Iterator[DryRun]:
        """A block in which `form` may run the function on a sample. It must have no effects."""
        before = list(self.form.traces)
        try:
            with self._dry_run() as seen:
                yield seen
        finally:
            if self._traced:
                self._traced.tries.append(self.strings)
                for new in set(self.form.traces).difference(before):
                    new.constants[:] = map(seen.original, new.constants)
        self.form.is_random |= seen.random
        # A size that it stores may be the very number that was there. As a symbol it is not.
        snapshot = self.surroundings.snapshot
        if stored := [x for x in snapshot.changes() if _has_symbol(x.new)]:
            snapshot.undo(stored)
            self.effect = f"changes {snapshot.name(stored[0])!r}"
            self.form.give_up(self.effect)

    def why_not_traced(self, details: Details) -> str:
        """For a traced function, a reason not to try this call, or the empty string."""
        assert self._traced is not None
        if (
            reason := self.failure
            or self._traced.obstacle
            or self.form.why_not_traced(details, self.target)
        ):
            return reason
        if len(tries := self._traced.tries) >= _MAX_TRACES:
            return string_that_varies(tries) or (
                f"has been traced {_MAX_TRACES} times, since its calls differ in lengths of lists, "
                "flags, ranks or tests of a size"
            )
        if caches_parametrizations():
            return "is called under parametrize.cached"
        if has_global_hooks():
            return "is called under a global module hook"
        modules = [*self._traced.snapshot.reach.modules, *self._statics]
        return (
            "has hooks" if any(isinstance(x, nn.Module) and has_hooks(x) for x in modules) else ""
        )

    def bound(self, details: Details, outcome: Outcome) -> "LiftedSignature":
        """The signature of a call whose outcome a weave has. It is traced on filler if need be."""
        form, target = self.form, self.target
        if (trace := form.trace_for(details)) is None and (
            target.traced or not form.why_not_traced(details, target)
        ):
            rows = [filler(x, self.device) for x in details if type(x) is RowType]
            with suppress(Exception):
                has_effects = all(self.has_effects(details, rows) for _ in range(2))
                if not (has_effects or (target.traced and self.why_not_traced(details))):
                    with self.probing():
                        form.add_trace(target, self.key, details, rows, self.device)
            if self.effect:
                raise StaleOperation(self.title(target), self.effect)
            trace = form.trace_for(details)
        case = Case.of(details, outcome, trace)
        found = trace and trace.results_for(case.sizes[: len(trace.kinds)])
        if trace and found != on_devices(outcome.results, repeat(None)):
            case = case._replace(trace=None)
        return LiftedSignature(self, details, case)

    def run(self, signature: "LiftedSignature", batch: Batch) -> Sequence[Any]:
        if not self.surroundings.hold():
            with self.surroundings.entered():
                return self.run(signature, batch)
        self._unchanged.require()
        trace: Trace | None = signature.trace
        outcome: Outcome = signature.outcome
        if trace and (batch.sizes is not None or outcome.method == TRACE):
            sizes = signature.sizes if batch.sizes is None else batch.sizes
            arguments = list(map(as_jagged, batch.tensors))
            device = arguments[0].device if arguments else self.device
            fused = fused_by(batch.fuser if self._traced else None)
            return trace.run(batch.rows, device, arguments, self._shared, sizes, fused)
        outcome = outcome._replace(method=SINGLY) if outcome.method == TRACE else outcome
        function, structure = self.target.function, signature.structure
        with switched(recorder=None, setting=self._setting):
            results = run_batched(function, structure, outcome, self.mode, batch)
        for x, (type, _) in zip(results, signature.results, strict=True):
            if x.shape[1:] != type.shape or x.dtype != type.dtype:
                raise ChangedOutcome(f"a call gave {RowType.of_rows(x)} where it had given {type}")
        return results


def fused_by(fuser: Fuser | None) -> Callable[[Any], Any] | None:
    """The `fused` for `Trace.run`."""
    if fuser is None or current_mode().autocast:
        return None
    from treefold._compile.kernels import KERNELS  # which loads the compiler

    return lambda run: KERNELS[run] if run in KERNELS and fuser.has_kernels() else run


def string_that_varies(calls: Collection[tuple[str, ...]]) -> str:
    """If most of these kinds of call differ by a string, a phrase that names it."""
    values = max(map(set, zip_longest(*calls, fillvalue="")), key=len, default=set())
    if len(values) <= max(len(calls) / 2, _FEW_STRINGS):
        return ""
    return f"is given a string that differs between examples, such as {max(values)!r:.40}"


def _has_symbol(x: object) -> bool:
    return any(issubclass(type(leaf), SYMBOLIC) for leaf in leaves(x))


def _statics(key: Key) -> list[Any]:
    if type(key) is tuple:
        return [x for item in key[1:] for x in _statics(item)]
    return [key.value] if type(key) is Static else []


class LiftedSignature(Recorded):
    """A batch has one for each size of each call, so it holds little and looks the rest up."""

    lists = 0
    outcome: Any = property(attrgetter("_case.outcome"))
    arguments: Any = property(attrgetter("_case.arguments"))
    results: Any = property(attrgetter("_case.results"))
    sizes: Any = property(attrgetter("_case.sizes"))
    trace: Any = property(attrgetter("_case.trace"))
    target: Any = property(attrgetter("_family.target"))
    call_mode: Any = property(attrgetter("_family.mode"))
    surroundings: Any = property(attrgetter("_family.surroundings"))
    strings: Any = property(attrgetter("_family.strings"))
    is_torch_call: Any = property(attrgetter("_family.target.lifted"))
    weight_size: Any = property(attrgetter("_family.weight_size"))
    has_widths: Any = property(attrgetter("_family.target.lifted"))

    def __init__(self, family: Family, details: Details, case: Case) -> None:
        self._family, self._details, self._case = family, details, case
        if case.obstacle or not case.trace or case.trace.singly:
            self._note_obstacle()

    def _note_obstacle(self) -> None:
        obstacle, trace = self._case.obstacle, self.trace
        if self.outcome.method in (SINGLY, AT_ONCE) or (self.outcome.method == TRACE and not trace):
            self.singly, obstacle = True, obstacle or "must run at once"
        self._family.has_obstacles |= bool(obstacle or trace)
        if obstacle:
            self.obstacle = obstacle if " at " in obstacle else f"{obstacle} at {users_line()}"

    @property
    def family(self) -> Hashable:  # type: ignore[override]
        return self._case.trace and (self._family, self._case.trace)

    @property
    def mode(self) -> Mode:  # type: ignore[override]
        """A tensor that is written to under no_grad keeps its gradient, so its copy must."""
        mode = self._family.mode
        return mode._replace(grad=not mode.inference) if self.outcome.overwrites else mode

    @property
    def name(self) -> str:
        return self._family.title(self.target)

    @property
    def structure(self) -> Structure:  # type: ignore[override]
        return structure_of_form(self._family.key, self._details)

    def covers(self, sizes: Any) -> bool:
        if not (trace := self.trace):
            return False
        given = len(trace.kinds)
        rows = set(map(tuple, sizes[:, :given].tolist()))
        return all(
            trace.check([kind(x) for kind, x in zip(trace.kinds, row, strict=True)]) is not None
            for row in rows
        )

    def requests(self, sizes: Any) -> Iterable[Request]:
        return self.trace.requests(sizes) if self.trace else ()

    def traceable(self) -> Traceable | None:
        trace, family, sizes = self.trace, self._family, self.sizes
        is_usual = self.target.traced and trace and not self.outcome.overwrites
        if not (is_usual and self.arguments and self.surroundings.hold()):
            return None
        family._unchanged.require()

        def run(batch: Batch) -> Sequence[Tensor]:
            given, device = list(map(as_jagged, batch.tensors)), batch.tensors[0].device
            results = trace.run(batch.rows, device, given, family._shared, sizes)
            return as_columns(results, self.results)

        constants = [x for x in trace.constants if x is not None]
        return Traceable((trace, sizes), run, [*family._shared, *constants])

    def run(self, batch: Batch) -> Sequence[Any]:
        results = self._family.run(self, batch)
        return as_columns(results, self.results) if batch.sizes is None else results

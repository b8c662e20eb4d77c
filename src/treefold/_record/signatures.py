"""Find the signature of a call: on this tape, else in the model's memory, else by a new probe."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor

from treefold._ir.outcome import NeedsLoop, NotAnArgument, Outcome
from treefold._ir.pattern import Details
from treefold._ir.reason import Cause, Reason
from treefold._ir.rows import RowType
from treefold._ir.signature import Signature
from treefold._ir.structure import Structure, slots
from treefold._ir.tape import Lengths, Operands
from treefold._ir.values import Setting
from treefold._journal import PROBING, phase
from treefold._ops.batched import BatchedKind
from treefold._ops.builtin import Builtin, BuiltinKind
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.kind import CallKind, Guard, Recorded
from treefold._ops.namespace import Namespace
from treefold._ops.probe import ALONE, Probed
from treefold._ops.samples import Samples, counting
from treefold._ops.seals import Unopened
from treefold._ops.target import Marked, Target, may_mix_rows
from treefold._ops.traced import Kinds, TracedKind
from treefold._ops.traces import Version
from treefold._ragged.ragged import as_group
from treefold._record.builder import TapeBuilder
from treefold._record.placement import Placement
from treefold._record.shortcuts import Shortcuts
from treefold._record.thread_state import Outside
from treefold._run.blame import name_operation, vouch_for
from treefold._run.tally import Tally
from treefold._state.dry_run import plain_saving
from treefold._state.effects import Refused
from treefold._state.snapshot import Snapshot
from treefold._torch.calls import Func
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import Mode, current_mode
from treefold._trace.graph import NeedsNumbers

_MAX_GUARDS = 8  # that are tried, or probed, for one function and pattern in one batch


class SignatureCache:
    """The kinds and signatures of one tape.

    `known` gives the tensor of a value that needs no computing. `seeds` tells whether the examples
    may seed a generator, so that no draw can be put off.
    """

    def __init__(
        self,
        builder: TapeBuilder,
        namespace: Namespace,
        outside: Outside,
        placement: Placement,
        known: Callable[[int], Tensor | None],
        seeds: Callable[[], bool],
        tally: Tally,
    ) -> None:
        self._builder, self._namespace, self._outside = builder, namespace, outside
        self._placement, self._seeds, self._setting = placement, seeds, builder.constants.setting
        self._samples = Samples(builder.tape, self._setting.device, known)
        self._maker = Kinds(namespace, self._setting, outside.function_modes, tally)
        # By function, mode and pattern, the kinds with different guards, the last used first.
        self._kinds: defaultdict[Hashable, list[CallKind]] = defaultdict(list)
        self._probed = Counter[Hashable]()
        self._snapshots: dict[Snapshot, None] = {}  # of what the operations so far read
        self.shortcuts, self._tally = Shortcuts(builder), tally
        self.by_caller: dict[Hashable, Recorded] = {}
        """The signatures of callers that have keys of their own, such as blocks."""
        self.at_once = Counter[Recorded]()
        """How many calls of each signature could not wait, and so are not on the tape."""
        self.has_initialised_weights = False
        """Whether a probe has made the weights of a lazy module, which draws random numbers."""

    def kinds(self) -> Iterator[CallKind]:
        return (kind for kinds in self._kinds.values() for kind in kinds)

    def _guarded(self, key: Hashable) -> CallKind | None:
        """Return the kind with this function, mode and pattern whose guard holds, if any does."""
        if not (kinds := self._kinds.get(key)) or kinds[0].guard.holds():
            return kinds[0] if kinds else None
        for place, kind in enumerate(kinds[1:_MAX_GUARDS], 1):
            if kind.guard.holds():
                kinds.insert(0, kinds.pop(place))
                return kind
        return None

    def batched(
        self, operation: Marked, pattern: Structure, operands: Operands, lengths: Lengths
    ) -> Recorded:
        """Return the signature for a call of a `td.batched` or built-in operation."""
        key = operation._key, (mode := current_mode()), pattern
        if kind := self._guarded(key):
            return kind.signatures[()]
        call = operation._target, pattern, mode, operands, lengths
        signature = self.add_batched(key, *call, operation=operation)
        if signature.outcome is not ALONE or self._probed[key] > 1:  # one call may fill a cache
            signature.kind.signatures[()] = signature
            self._kinds[key].insert(0, signature.kind)
        return signature

    def add_batched(
        self,
        key: Hashable,
        target: Target,
        pattern: Structure,
        mode: Mode,
        operands: Operands,
        lengths: Lengths = (),
        outcome: Outcome | None = None,
        operation: Marked | None = None,
    ) -> Recorded:
        """Put a new signature on the tape. Unless its `outcome` is given, that may take a probe.

        Without the `operation` itself, its calls cannot run alone, so an obstacle means a loop.
        """
        signature: Recorded
        if isinstance(function := target.function, Builtin):
            signature = BuiltinKind(function, pattern, mode).signature()
        else:
            with without_function_modes():
                kind = BatchedKind(target, pattern, mode, self._namespace.title)
            if outcome:
                signature = kind.signature(outcome)
            else:
                kind.mixes_rows = operation._mixes_rows if operation else may_mix_rows(function)
                probed = self._recall_or_probe(key, kind, operands, lengths)
                with without_function_modes():
                    signature = self._from_probe(kind, probed, operation)
        if any(type.device for type in signature.types):
            self._placement.spread()
        self._builder.tape.add_signature(signature)
        return signature

    def _recall_or_probe(
        self, key: Hashable, kind: BatchedKind, operands: Operands, lengths: Lengths
    ) -> Probed:
        # What this looks at, such as a training flag, is not the example's doing.
        with switched(recorder=INSIDE_OPERATION), without_function_modes():
            probed = self._maker.prober.recall(kind, kind.mixes_rows)
        self._probed[key] += not probed or bool(probed.obstacle)
        if probed:
            return probed
        if self._probed[key] > _MAX_GUARDS and not kind.mixes_rows:
            last = self._kinds[key][0].guard.snapshot
            name = next(map(last.name, last.changes()), "state")
            reason = Reason(Cause.CHANGING_STATE, f"reads {name!r}, which keeps changing")
            return Probed(ALONE, last, reason)
        with phase(PROBING), self._outside.entered(INSIDE_OPERATION):
            return self._probe_batched(kind, operands, lengths)

    def _probe_batched(self, kind: BatchedKind, operands: Operands, lengths: Lengths) -> Probed:
        arguments, prober = slots(kind.pattern), self._maker.prober
        self._samples.compute(operands)
        try:
            with plain_saving():
                with counting(kind.mode).entered():
                    sample = self._samples.twice(arguments, operands, lengths)
                return prober.probe(kind, kind.mixes_rows, sample)
        except Exception as error:
            name_operation(error, kind.name, arguments)
            vouch_for(error)
            scalars = [slot.list_index for slot in arguments if slot.type.shape == ()]
            if any(index >= 0 for index in scalars):
                error.add_note(
                    "A list arrives as a td.Ragged. For a vector, pass torch.tensor(list)."
                )
            elif scalars:
                error.add_note("Numbers and flags are stacked; td.shared keeps one whole.")
            raise
        finally:
            self.has_initialised_weights |= prober.has_initialised_weights

    def _from_probe(self, kind: BatchedKind, probed: Probed, operation: Marked | None) -> Recorded:
        """Give a kind what its probe found, and return its signature."""
        signature = kind.signature(probed.outcome, probed.states)
        if probed.obstacle:
            if not callable(operation):
                raise NeedsLoop(f"{kind.name} {probed.obstacle}")
            kind.target = Target(partial(_alone, operation, self._setting), kind.name)
            signature.singly, signature.obstacle = True, probed.obstacle
            return signature
        if probed.is_random:
            self._require_free_draws()
        kind.guard = Guard(probed.snapshot, probed.has_settings, self._namespace.is_exposed)
        kind.guard.require_real()
        kind.is_weightless = kind.mode.grad and not probed.has_weights
        kind.written, self._snapshots[probed.snapshot] = probed.written, None
        return signature

    def traced(
        self,
        key: Hashable,
        target: Target,
        pattern: Structure,
        mode: Mode,
        extra: Hashable = (),
        is_automatic: bool = False,
    ) -> TracedKind:
        """Return the kind of a call to code for one example. The `key` identifies its target."""
        key = key, mode, pattern, extra, is_automatic
        kind: TracedKind | None = self._guarded(key)  # type: ignore[assignment]
        if kind is None:
            with switched(recorder=INSIDE_OPERATION), without_function_modes():
                kind = TracedKind(self._maker, target, pattern, mode, extra, is_automatic)
            self._snapshots[kind.guard.snapshot] = None
            self._kinds[key].insert(0, kind)
        return kind

    def version_of(self, target: Target) -> Version:
        """Return the version of a traced function for the present state of all that it reads."""
        with switched(recorder=INSIDE_OPERATION), without_function_modes():
            return self._maker.version_of(target)

    def add_traced(
        self, kind: TracedKind, details: Details, operands: Operands, groups: Sequence[int] = ()
    ) -> Signature[TracedKind] | None:
        """Put a kind's signature for new sizes on the tape. None means that it is not traced."""
        if (known := kind.traces.recall(kind, details)) is None:
            self._tally.probes += 1
            with phase(PROBING), self._outside.entered(INSIDE_OPERATION):
                known = self._probe_traced(kind, details, operands, groups)
        if known is None or (kind.traces.obstacle and kind.target.is_traced):
            return None
        return self.add_known(kind, details, known)

    def add_known(self, kind: TracedKind, key: Details, known: Recorded) -> Signature[TracedKind]:
        """Put on the tape a signature that a kind's `traces` have given."""
        if kind.traces.is_random:
            self._require_free_draws()
        signature = kind.signatures[key] = kind.own(known)
        self._builder.tape.add_signature(signature)
        return signature

    def _probe_traced(
        self, kind: TracedKind, details: Details, operands: Operands, groups: Sequence[int]
    ) -> Recorded | None:
        """Probe a call on filler, and if that tells nothing on its real numbers."""
        is_traced, types = kind.target.is_traced, [x for x in details if type(x) is RowType]

        def probe(is_real: bool) -> Recorded | None:
            if is_traced and kind.why_not_traced(details):
                return None
            rows = self._samples.rows(types, operands, is_real)
            rows = [as_group(x[...]) if i in groups else x for i, x in enumerate(rows)]
            if is_traced:  # which may ask whether two arguments are one
                rows = [rows[list(operands).index(value)] for value in operands]
            try:
                if kind.has_effects(details, rows):
                    return None
                with kind.probing():
                    found = kind.traces.probe(kind, details, rows, self._setting.device, is_real)
                return None if kind.effect else found
            except Unopened as refusal:
                kind.version.flatten.open(refusal.names)
                kind.failure = refusal.reason
                return None
            except Refused as refusal:
                kind.traces.give_up(refusal.reason)
                return None
            except Exception as error:
                if is_real and is_traced:  # which comes again, at the call that it belongs to
                    kind.failure = _reason_for(error)
                    return None
                name_operation(error, kind.name, types)
                raise
            finally:
                self.has_initialised_weights |= kind.has_initialised_weights

        if not (is_traced and self._samples.are_known(operands)):
            with suppress(Exception, NeedsNumbers):
                if (found := probe(is_real=False)) or kind.effect or kind.traces.needs_outline:
                    return found
        return probe(is_real=True)

    def _require_free_draws(self) -> None:
        """Ask for a loop if random draws cannot be put off and reordered."""
        if self._seeds():
            raise NeedsLoop("they may seed a random generator, so their draws must come in order")

    @property
    def bulk_cost(self) -> int:
        """The cost of `require_unchanged_bulk`, in the units of `Place.cost`."""
        return sum(snapshot.reach.bulk_cost for snapshot in self._snapshots)

    def require_unchanged_bulk(self) -> None:
        """Ask for a loop if a large container has changed, which guards are too quick to see."""
        for snapshot in self._snapshots:
            for change in snapshot.changes():
                if change.place.is_bulk and not change.is_resize:
                    name = snapshot.name(change)
                    raise NeedsLoop(f"they change {name!r}, which an operation reads")

    def look_again(self, has_changed: bool) -> None:
        """Give later calls new kinds, if the model is known or found to have changed."""
        if has_changed or any(x.changes() for x in self._snapshots):
            self.forget()
            self._maker = Kinds(
                self._namespace, self._setting, self._outside.function_modes, self._tally
            )

    def forget(self) -> None:
        """Drop all kinds, as the tape has started afresh or the batch has ended."""
        for kind in self.kinds():  # whose signatures refer back to it
            kind.signatures.clear()
        for known in (self._kinds, self.by_caller, self.at_once, self._probed, self._snapshots):
            known.clear()
        self.shortcuts.forget()
        self._samples.forget()


def _reason_for(error: Exception) -> Reason:
    if isinstance(error, NotAnArgument):
        what = "takes a computed tensor from an attribute or a closure"
        return Reason(Cause.CHANGING_STATE, what)
    return Reason(Cause.OTHER, f"raises {error!r:.200} when it runs alone")


def _alone(operation: Func, setting: Setting, /, *args: object, **kwargs: object) -> object:
    """Call an operation on one example's real values, as a loop would."""
    with switched(setting=setting):
        return operation(*args, **kwargs)

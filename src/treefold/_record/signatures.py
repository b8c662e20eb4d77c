"""Find the signature of a call: on this tape, else in the memory of probes, else by a new probe."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from treefold._ir.outcome import AT_ONCE, NeedsLoop, Outcome
from treefold._ir.rows import RowType
from treefold._ir.structure import Structure, slots
from treefold._ir.values import Setting
from treefold._journal import PROBING, phase
from treefold._ops.arguments import Key, structure_for
from treefold._ops.builtin import Builtin, BuiltinSignature
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.families import Families, Family, LiftedSignature
from treefold._ops.forms import Case, Details, form_of
from treefold._ops.namespace import Namespace
from treefold._ops.probe import ALONE, Probed, Prober
from treefold._ops.samples import Samples, counting
from treefold._ops.signature import OperationSignature, Recorded
from treefold._ops.surroundings import Surroundings
from treefold._ops.target import Marked, Target, may_mix_rows
from treefold._ragged.ragged import as_group
from treefold._record.builder import Entry, TapeBuilder
from treefold._record.shortcuts import Shortcuts
from treefold._record.thread_state import Outside
from treefold._run.blame import name_operation
from treefold._state.dry_run import plain_saving
from treefold._state.snapshot import Snapshot
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import Mode

_MAX_SURROUNDINGS = 8  # that are probed for one kind of call in one batch


class SignatureCache:
    def __init__(
        self,
        builder: TapeBuilder,
        namespace: Namespace,
        outside: Outside,
        known: Callable[[int], Tensor | None],
        seeds: Callable[[], bool],
    ) -> None:
        """`known` gives the tensor of a value that needs no computing.

        `seeds` tells whether the examples may seed a generator, so that no draw can be put off.
        """
        self.entries: dict[Hashable, Entry] = {}
        """By operation, mode and the key of the arguments. Call `find` for one that is missing.

        Of those for different surroundings, this has the one that was used last.
        """
        self.families: dict[Hashable, Family] = {}
        """The same for code that is written for one example, by the form of the arguments."""
        self.shortcuts, self.probes = Shortcuts(builder), 0
        self._builder, self._title, self._outside = builder, namespace.title, outside
        setting, self._namespace = builder.constants.setting, namespace
        self._samples, self._seeds = Samples(builder.tape, setting.device, known), seeds
        self._families = Families(namespace, setting, outside.function_modes)
        self.prober = Prober(namespace.cache.probes, self._families.circumstances, setting.device)
        self._others: dict[Hashable, list[Entry]] = {}  # all of `entries`, the latest first
        self._probed: dict[Hashable, int] = {}
        self._snapshots: dict[Snapshot, None] = {}  # of what the operations so far read

    def find(
        self,
        key: tuple[Hashable, Mode, Key],
        operation: Marked,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> Entry:
        """The entry for a call of a `batched` operation in its present surroundings."""
        _, mode, arguments = key
        others = self._others.setdefault(key, [])
        for entry in others[:_MAX_SURROUNDINGS]:
            if entry.signature.surroundings.hold():
                self.entries[key] = entry
                return entry
        self.entries.pop(key, None)
        entry = self.add(
            key, operation._target, arguments, mode, operands, lengths, None, operation
        )
        if entry.signature.outcome is ALONE and self._probed.get(key) == 1:
            del self.entries[key]  # the first call may only fill a cache
        else:
            others.insert(0, entry)
        return entry

    def add(
        self,
        key: Hashable,
        target: Target,
        arguments: Key,
        mode: Mode,
        operands: Sequence[int],
        lengths: Sequence[int] = (),
        outcome: Outcome | None = None,
        operation: Marked | None = None,
    ) -> Entry:
        """Make the entry for a call. Unless its `outcome` is given, that may take a probe.

        Without the `operation` itself, the call is taken to run in steps.
        """
        structure = structure_for(arguments)
        if isinstance(how := target.function, Builtin):
            signature: Recorded = BuiltinSignature(target, structure, how.outcome(structure), mode)
        elif outcome:
            with without_function_modes():
                signature = OperationSignature(target, structure, outcome, mode, self._title)
        else:
            mixes_rows = operation._mixes_rows if operation else may_mix_rows(how)
            probed = self._found(key, target, structure, mode, mixes_rows, operands, lengths)
            with without_function_modes():
                signature = self._signature(operation, target, structure, mode, mixes_rows, probed)
        return self.entries.setdefault(key, self._entry(signature))

    def _found(
        self,
        key: Hashable,
        target: Target,
        structure: Structure,
        mode: Mode,
        mixes_rows: bool,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> Probed:
        # What this looks at, such as a training flag, is not the example's doing.
        with switched(recorder=INSIDE_OPERATION), without_function_modes():
            probed = self.prober.recall(target, structure, mode, mixes_rows)
        if probed and not probed.obstacle:
            return probed
        self._probed[key] = count = self._probed.get(key, 0) + 1
        if probed:
            return probed
        if count > _MAX_SURROUNDINGS and not mixes_rows:
            last = self._others[key][0].signature.surroundings.snapshot
            names = [last.name(change) for change in last.changes()] or ["state"]
            return Probed(ALONE, last, f"reads {names[0]!r}, which keeps changing")
        with phase(PROBING), self._outside.entered(INSIDE_OPERATION):
            return self._probe(target, structure, mode, mixes_rows, operands, lengths)

    def _signature(
        self,
        operation: Marked | None,
        target: Target,
        structure: Structure,
        mode: Mode,
        mixes_rows: bool,
        probed: Probed,
    ) -> OperationSignature:
        if probed.obstacle:
            if not callable(operation):
                raise NeedsLoop(f"{self._title(target)} {probed.obstacle}")
            alone = _Alone(operation, self._builder.constants.setting)
            target = Target(alone, self._title(target))
        signature = OperationSignature(target, structure, probed.outcome, mode, self._title)
        if probed.obstacle:
            signature.singly, signature.obstacle = True, probed.obstacle
            return signature
        self._require_free_draws(probed.is_random)
        signature.surroundings = Surroundings(
            probed.snapshot, probed.has_settings, self._namespace.is_exposed
        )
        signature.surroundings.require_real()
        signature.is_weightless = mode.grad and not probed.has_weights
        signature.mixes_rows, signature.written = mixes_rows, probed.written
        self._snapshots[probed.snapshot] = None
        return signature

    def _require_free_draws(self, is_random: bool) -> None:
        if is_random and self._seeds():
            raise NeedsLoop("they may seed a random generator, so their draws must come in order")

    @property
    def bulk_cost(self) -> int:
        return sum(snapshot.reach.bulk_cost for snapshot in self._snapshots)

    def require_unchanged_bulk(self) -> None:
        """Each call has made sure of its surroundings, but for the bulk of large containers."""
        for snapshot in self._snapshots:
            for change in snapshot.changes():
                if change.place.is_bulk and not change.is_resize:
                    name = snapshot.name(change)
                    raise NeedsLoop(f"they change {name!r}, which an operation reads")

    def traced_family(self, key: tuple[Any, ...], target: Target) -> Family:
        """The family for a call of a traced function in its present surroundings."""
        if (family := self.families.get(key)) is None or family.surroundings.hold():
            return family or self.add_family(key, target)
        with switched(recorder=INSIDE_OPERATION):
            own = key, self._families.version_of(target), family.surroundings.now()
        if own not in self.families:
            self.families[own] = self._new_family(key, target)
        return self.families[own]

    def add_family(self, key: tuple[Any, ...], target: Target) -> Family:
        """`key` is the function's, the mode, the form, and anything else that parts families."""
        return self.families.setdefault(key, self._new_family(key, target))

    def _new_family(self, key: tuple[Any, ...], target: Target) -> Family:
        with switched(recorder=INSIDE_OPERATION), without_function_modes():
            family = self._families.add(target, key[2], key[1], *key[3:])
        self._snapshots[family.surroundings.snapshot] = None
        return family

    def add_case(
        self, family: Family, details: Details, operands: Sequence[int], groups: Sequence[int] = ()
    ) -> Any:
        """Make the entry for a call of a family. None for one that cannot be traced."""
        if (case := family.form.case(details)) is None:
            self.probes += 1
            with phase(PROBING), self._outside.entered(INSIDE_OPERATION):
                case = self._probe_case(family, details, operands, groups)
        if case is None or (family.form.obstacle and family.target.traced):
            return None
        self._require_free_draws(family.form.is_random)
        signature, signatures = (
            LiftedSignature(family, details, case),
            self._builder.tape.signatures,
        )
        if case.trace and (like := family.like.get(case.trace)):
            entry = like.resized(signature, len(signatures), case.types)
            signatures.append(signature)
        else:
            entry = family.like[case.trace] = self._entry(signature)
            results, overwrites, _, same, method = case.outcome
            effects = overwrites, same, method == AT_ONCE
            entry.like = family.outcomes.setdefault(
                (form_of(results, False)[0], *effects), entry.like
            )
        family.entries[details] = entry
        return entry

    def _entry(self, signature: Recorded) -> Entry:
        signatures = self._builder.tape.signatures
        signatures.append(signature)
        return Entry(signature, len(signatures) - 1, self._outside.mode.grad)

    def _probe_case(
        self, family: Family, details: Details, operands: Sequence[int], groups: Sequence[int]
    ) -> Case | None:
        target, types = family.target, [x for x in details if type(x) is RowType]

        def probe(real: bool) -> Case | None:
            if target.traced and family.why_not_traced(details):
                return None
            rows = self._samples.rows(types, operands, real)
            rows = [as_group(x[...]) if i in groups else x for i, x in enumerate(rows)]
            if target.traced:  # which may ask whether two arguments are one
                rows = [rows[list(operands).index(value)] for value in operands]
            try:
                if family.has_effects(details, rows):
                    return None
                with family.probing():
                    case = family.form.probe(target, family.key, details, rows, family.device, real)
                return None if family.effect else case
            except Exception as error:
                if real and target.traced:  # which comes again, at the call that it belongs to
                    family.failure = f"raises {error!r:.200} when it runs alone"
                    return None
                name_operation(error, self._title(target), types)
                raise
            finally:
                self.prober.initialised_weights |= family.has_initialised_weights

        with suppress(Exception):
            if (case := probe(real=False)) or family.effect:
                return case
        return probe(real=True)

    def look_again(self, has_changed: bool) -> None:
        """The model may have changed since its signatures were found, or is known to have."""
        if not (has_changed or any(x.changes() for x in self._snapshots)):
            return
        self.forget()
        old = self._families
        self._families = Families(old.namespace, old.setting, self._outside.function_modes)

    def forget(self) -> None:
        """The tape has started afresh, or the batch has ended."""
        for family in self.families.values():  # whose entries refer back to it
            family.entries.clear()
            family.like.clear()
        for known in (self.entries, self.families, self._others, self._probed, self._snapshots):
            known.clear()
        self.shortcuts.forget()
        self._samples.forget()

    def _probe(
        self,
        target: Target,
        structure: Structure,
        mode: Mode,
        mixes_rows: bool,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> Probed:
        self._samples.compute(operands)
        try:
            with counting(mode).entered(), plain_saving():
                sample = self._samples.twice(slots(structure), operands, lengths)
            return self.prober.probe(target, structure, mode, mixes_rows, sample)
        except Exception as error:
            name_operation(error, self._title(target), slots(structure))
            scalars = [slot.list_index for slot in slots(structure) if slot.type.shape == ()]
            if any(index >= 0 for index in scalars):
                error.add_note(
                    "A list arrives as a td.Ragged. For a vector, pass torch.tensor(list)."
                )
            elif scalars:
                error.add_note("Numbers and flags are stacked; td.shared keeps one whole.")
            raise


class _Alone:
    """Calls an operation on one example's real values, as a loop would."""

    def __init__(self, operation: Callable[..., object], setting: Setting) -> None:
        self._operation, self._setting = operation, setting

    def __call__(self, *args: object, **kwargs: object) -> object:
        with switched(setting=self._setting):
            return self._operation(*args, **kwargs)

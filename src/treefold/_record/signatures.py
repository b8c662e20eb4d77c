"""Find the signature of a call: on this tape, else in the memory of probes, else by a new probe."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, cast

from torch import Tensor, nn

from treefold._ir.outcome import AT_ONCE, Outcome
from treefold._ir.ragged import as_group
from treefold._ir.signature import RowType
from treefold._ir.structure import Structure, slots
from treefold._ops.arguments import Key, structure_for
from treefold._ops.builtin import Builtin, BuiltinSignature
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.families import Families, Family, LiftedSignature
from treefold._ops.forms import Case, Details, form_of
from treefold._ops.memory import Memory
from treefold._ops.namespace import Namespace
from treefold._ops.probe import Probed, Prober
from treefold._ops.signature import OperationSignature, Recorded
from treefold._ops.target import Target
from treefold._record.builder import Entry, TapeBuilder
from treefold._record.shortcuts import Shortcuts
from treefold._record.state import Outside
from treefold._run.blame import name_operation
from treefold._torch.clock import PROBING, phase
from treefold._torch.internals import without_function_modes
from treefold._torch.mode import Mode


class SignatureCache:
    def __init__(
        self,
        builder: TapeBuilder,
        namespace: Namespace,
        outside: Outside,
        known: Callable[[int], Tensor | None],
    ) -> None:
        """`known` gives the tensor of a value that needs no computing."""
        self.entries: dict[Hashable, Entry] = {}
        """By operation, mode and the key of the arguments. Call `add` for one that is missing."""
        self.families: dict[Hashable, Family] = {}
        """The same for code that is written for one example, by the form of the arguments."""
        self.shortcuts, self.probes = Shortcuts(builder), 0
        self._builder, self._title, self._outside = builder, namespace.title, outside
        setting = builder.constants.setting
        self.prober = Prober(builder.tape, setting.device, known)
        self._families = Families(namespace, setting, outside.function_modes)

    def add(
        self,
        key: Hashable,
        target: Target,
        arguments: Key,
        mode: Mode,
        operands: Sequence[int],
        lengths: Sequence[int] = (),
        outcome: Outcome | None = None,
    ) -> Entry:
        """Make the entry for a call. Unless its `outcome` is given, that may take a probe."""
        structure = structure_for(arguments)
        if isinstance(how := target.function, Builtin):
            signature: Recorded = BuiltinSignature(target, structure, how.outcome(structure), mode)
            return self.entries.setdefault(key, self._entry(signature))
        # What this looks at, such as a training flag, is not the example's doing.
        with switched(recorder=INSIDE_OPERATION), without_function_modes():
            circumstances = self._families.circumstances
            memory = None if outcome else Memory(target, arguments, mode, circumstances)
            probed: Probed | None = memory.recall() if memory else None
        if memory and probed is None:
            with phase(PROBING), self._outside.entered(INSIDE_OPERATION):
                probed, modules = self._probe(target, structure, mode, operands, lengths)
                memory.remember(probed, modules)
        with without_function_modes():
            outcome = probed.outcome if probed else cast(Outcome, outcome)
            signature = OperationSignature(target, structure, outcome, mode, self._title)
        if probed:
            signature.surroundings = probed.surroundings()
            signature.surroundings.require_real()
            signature.is_weightless = mode.grad and not probed.weights
        return self.entries.setdefault(key, self._entry(signature))

    def add_family(self, key: tuple[Any, ...], target: Target) -> Family:
        """`key` is the function's, the mode, the form, and anything else that parts families."""
        with switched(recorder=INSIDE_OPERATION), without_function_modes():
            return self.families.setdefault(
                key, self._families.add(target, key[2], key[1], *key[3:])
            )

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
            rows = self.prober.rows(types, operands, real)
            rows = [as_group(x[...]) if i in groups else x for i, x in enumerate(rows)]
            if target.traced:  # which may ask whether two arguments are one
                rows = [rows[list(operands).index(value)] for value in operands]
            try:
                with family.probing() as seen:
                    return family.form.probe(target, family.key, details, rows, family.device, real)
            except Exception as error:
                if real and target.traced:  # which comes again, at the call that it belongs to
                    family.failure = f"raises {error!r:.200} when it runs alone"
                    return None
                name_operation(error, self._title(target), types)
                raise
            finally:
                self.prober.initialised_weights |= bool(seen.lazy)

        with suppress(Exception):
            if case := probe(real=False):
                return case
        return probe(real=True)

    def look_again(self, has_changed: bool) -> None:
        """The model may have changed since its signatures were found, or is known to have."""
        if not has_changed and self._families.are_current():
            return
        self.forget()
        old = self._families
        self._families = Families(old.namespace, old.setting, self._outside.function_modes)

    def forget(self) -> None:
        """The tape has started afresh, or the batch has ended."""
        for family in self.families.values():  # whose entries refer back to it
            family.entries.clear()
            family.like.clear()
        self.entries.clear()
        self.families.clear()
        self.shortcuts.forget()
        self.prober.forget()

    def _probe(
        self,
        target: Target,
        structure: Structure,
        mode: Mode,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> tuple[Probed, Iterable[nn.Module]]:
        self.prober.compute(operands)
        try:
            return self.prober.probe(target, structure, mode, operands, lengths)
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

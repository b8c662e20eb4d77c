"""Find the signature of a call: on this tape, else in the memory of probes, else by a new probe."""

from collections.abc import Callable, Hashable, Iterable, Sequence

from torch import Tensor, nn

from treefold._ir.outcome import Outcome
from treefold._ir.structure import Structure, slots
from treefold._ops.arguments import Key, structure_for
from treefold._ops.context import INSIDE_OPERATION, switched
from treefold._ops.memory import Memory
from treefold._ops.namespace import Namespace
from treefold._ops.probe import Prober
from treefold._ops.signature import signature_for
from treefold._ops.target import Target
from treefold._record.builder import Entry, TapeBuilder
from treefold._record.shortcuts import Shortcuts
from treefold._record.state import Outside
from treefold._run.blame import name_operation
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
        self.shortcuts = Shortcuts(builder)
        self._builder, self._title, self._outside = builder, namespace.title, outside
        setting = builder.constants.setting
        self.prober = Prober(builder.tape, setting.device, known)
        training = next((module.training for module in namespace.modules()), None)
        self._circumstances = setting, training, *map(type, outside.function_modes)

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
        structure, builder = structure_for(arguments), self._builder
        # What this looks at, such as a training flag, is not the example's doing.
        with switched(recorder=INSIDE_OPERATION), without_function_modes():
            memory = None if outcome else Memory(target, arguments, mode, self._circumstances)
            outcome = memory.recall() if memory else outcome
        if outcome is None:
            assert memory is not None
            with self._outside.entered(INSIDE_OPERATION):
                outcome, modules = self._probe(target, structure, mode, operands, lengths)
                memory.remember(outcome, modules)
        with without_function_modes():
            signature = signature_for(target, structure, outcome, mode, self._title)
        signatures = builder.tape.signatures
        signatures.append(signature)
        entry = Entry(signature, len(signatures) - 1, self._outside.mode.grad)
        return self.entries.setdefault(key, entry)

    def forget(self) -> None:
        """The tape has started afresh."""
        self.entries.clear()
        self.shortcuts.forget()
        self.prober.forget()

    def _probe(
        self,
        target: Target,
        structure: Structure,
        mode: Mode,
        operands: Sequence[int],
        lengths: Sequence[int],
    ) -> tuple[Outcome, Iterable[nn.Module]]:
        if outcome := self.prober.guess(target, structure, mode, operands):
            return outcome, ()
        self.prober.compute(operands)
        try:
            return self.prober.probe(target, structure, mode, operands, lengths)
        except Exception as error:
            name_operation(error, self._title(target), slots(structure))
            if not target.lifted and any(slot.type.shape == () for slot in slots(structure)):
                error.add_note("Numbers and flags are stacked; td.shared keeps one whole.")
            raise

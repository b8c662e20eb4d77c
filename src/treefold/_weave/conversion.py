"""Record a weave's calls again, to find their types under another float dtype or autocast."""

from collections.abc import Sequence
from itertools import pairwise

from treefold._eager.recorder import EagerRecorder
from treefold._ir.containers import map_leaves
from treefold._ir.pattern import erase
from treefold._ir.rows import RowType, first_positions
from treefold._ir.structure import Structure, with_types
from treefold._ir.tape import Call, Tape
from treefold._ir.values import Value, ValueGroup
from treefold._ops.kind import Recorded
from treefold._ops.target import Target, identity
from treefold._torch.mode import TRAINING, Mode, current_mode
from treefold._weave.names import Binder
from treefold._weave.weave import Weave, check_flags
from treefold._weave.weaving import pack


def convert(recorder: EagerRecorder, old: Weave, index: int) -> Weave:
    """Return a weave of the same calls in the recorder's dtypes. Errors blame this index."""

    def as_example(_: int) -> Weave:
        with recorder.outside.entered():
            check_flags(old, recorder.namespace)
            result = map_leaves(_Replay(recorder, old).retyped, old._result)
            for value, _name in old._weights:
                recorder.builder.constants.remove(value)
            return pack(recorder, result)

    new: Weave = recorder.run(as_example, [index])[0]
    new._weights, new._flags, new._size = old._weights, old._flags, old._size
    new._reads = old._reads
    return new


class _Replay:
    """Puts a weave's calls on the recorder's tape, under the numbers that they had."""

    def __init__(self, recorder: EagerRecorder, old: Weave) -> None:
        self._recorder, self._before = recorder, old._precision
        self._types: dict[int, RowType] = {}
        namespace, constants = recorder.namespace, recorder.builder.constants
        for values, rows, device in old._constants:
            for value, row in zip(values.tolist(), rows, strict=True):
                self._types[value] = constants.restore(value, row, device)
        for value, name in old._weights:
            device = recorder.setting.away((weight := name.find(namespace)).device)
            self._types[value] = constants.restore(value, weight, device)
        signatures = list(map(Binder(namespace, recorder.setting, TRAINING), old._signatures))
        calls = Tape.of(old._calls)
        for call in map(calls.__getitem__, range(len(calls))):
            self._add(call, signatures[call.signature])
        recorder.builder.tape.values = old._calls.values

    def retyped(self, x: object) -> object:
        if type(x) is ValueGroup:
            return ValueGroup(self._type_of(x.members, x.member_type), x.members)
        return Value(self._types[x.value], x.value) if type(x) is Value else x

    def _add(self, call: Call, old: Recorded) -> None:
        number, example, first, operands, lengths = call
        cache, tape = self._recorder.signatures, self._recorder.builder.tape
        edges = pairwise(first_positions(old.arguments, lengths))
        types = [
            self._type_of(operands[start:stop], slot.type)
            for slot, (start, stop) in zip(old.arguments, edges, strict=True)
        ]
        if (signature := cache.by_caller.get(key := (number, *types))) is None:
            target, mode = old.kind.target, old.kind.mode
            structure = with_types(old.structure, iter(types))
            if mode.autocast == self._before.autocast:
                mode = mode._replace(autocast=current_mode().autocast)
            if target.is_torch_call or target.is_traced:
                signature = self._traced(target, structure, mode, operands)
            else:
                signature = cache.add_batched(key, target, structure, mode, operands, lengths)
            cache.by_caller[key] = signature
        starts = first_positions(signature.results, lengths)
        tape.values = first
        tape.add_call(signature.number, example, operands, lengths, starts[-1])
        for type, (start, stop) in zip(signature.types, pairwise(starts), strict=True):
            self._types.update(dict.fromkeys(range(first + start, first + stop), type))

    def _traced(
        self, target: Target, structure: Structure, mode: Mode, operands: list[int]
    ) -> Recorded:
        cache, (pattern, details) = self._recorder.signatures, erase(structure, target.is_traced)
        kind = cache.traced(identity(target.function), target, pattern, mode)
        if (signature := cache.add_traced(kind, details, operands)) is None:
            reason = kind.why_not_traced(details)
            raise RuntimeError(f"a traced function now {reason}. Make the weaves again.")
        return signature

    def _type_of(self, values: Sequence[int], before: RowType) -> RowType:
        """Return the new type of a value or of a list's members."""
        found = {self._types[value] for value in values}
        if len(found) > 1:
            raise TypeError(f"the members of a list must have one type, not {found}")
        if found:
            return found.pop()
        dtype = self._recorder.setting.dtype if before.dtype == self._before.dtype else before.dtype
        return RowType(before.shape, dtype, before.device)

"""Record a call that does more than make new values of a fixed size.

It may return lists or its own argument, write to an argument, or be unable to wait.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treefold._device.staged import DATA
from treefold._eager.changes import Changes
from treefold._eager.deferred import Deferred, make_deferred_calls, resolved
from treefold._eager.saved import Saved
from treefold._eager.torch_recorder import TorchRecorder
from treefold._eager.writes import Writes, can_adopt
from treefold._ir.containers import leaves, map_leaves
from treefold._ir.outcome import AT_ONCE, STATIC, NeedsLoop
from treefold._ir.rows import first_positions
from treefold._ir.signature import Batch
from treefold._ir.structure import build, statics
from treefold._ir.values import materialise
from treefold._journal import current, note
from treefold._ops.kind import Recorded
from treefold._ragged.arrays import ints
from treefold._record.builder import runaway
from treefold._record.pending import Pending, PendingGroup, tracked_anchor
from treefold._run.blame import name_example, name_operation
from treefold._run.executor import StepRun
from treefold._torch.internals import shares_memory, tensors_among, version


class Effects:
    def __init__(
        self, recorder: TorchRecorder, writes: Writes, saved: Saved, changes: Changes
    ) -> None:
        self._recorder, self._builder, self._reader = recorder, recorder.builder, recorder.reader
        self.aliases, self.writes, self.saved = recorder.aliases, writes, saved
        self.weaving, self._grad, self._changes = recorder.weaving, torch.is_grad_enabled(), changes
        self._executor = recorder.evaluator.executor

    def settled(self, root: Any, found: Sequence[Any] | None = None) -> Any:
        """Arguments or results, with a pending value for each deferred or adopted tensor.

        `found` are their leaves, if those are at hand.
        """
        changed, writes = {}, bool(self.writes)
        for x in leaves(root) if found is None else found:
            kind = type(x)
            if writes and kind in DATA:
                if (y := self.writes.stand_in(x)) is not x:
                    changed[id(x)] = y
            elif kind is Deferred and (y := resolved(x)) is not x:
                changed[id(x)] = (
                    self.writes.stand_in(y) if isinstance(y, Tensor) and type(y) in DATA else y
                )
        return map_leaves(lambda x: changed.get(id(x), x), root) if changed else root

    def write_alone(self, signature: Recorded, operands: Sequence[int], x: Any) -> bool:
        """Record a write, as in `x += y`, if all it does is change a value that has no views."""
        builder, outcome = self._builder, signature.outcome
        if (
            outcome.overwrites != (0,)
            or outcome.method == AT_ONCE
            or signature.size != 1
            or signature.kind.mode.grad < self._grad
            or not (outcome.same or signature.kind.target.function is Tensor.__setitem__)
            or not (type(x) is Pending and x.example is builder.example and x.value == operands[0])
            or vars(x)
            or builder.is_waiting()
            or self.aliases.family(x.value) is not None
        ):
            return False
        if self._reader.loans:
            self._require_no_array(x)
        x.value = builder.bind(signature, operands, ())
        builder.note_successor(x.value, operands[0])
        return True

    def prepare_write(
        self,
        signature: Recorded,
        operands: list[int],
        lengths: Sequence[int],
        args: Any,
        kwargs: Any,
    ) -> bool:
        """Make what was put off, and adopt real targets. True if the call must start again."""
        if self._builder.has_stand_ins and make_deferred_calls(self._builder, joins=False):
            return True
        constants = self._builder.constants
        if signature.kind.target.is_torch_call and not pending_in(args, kwargs):
            return False
        if (
            signature.kind.target.is_torch_call
        ):  # what else it writes to is state, such as running statistics
            args, kwargs = args[:1], {}
        starts, slots = first_positions(signature.arguments, lengths), signature.outcome.overwrites
        values = {
            operands[starts[i]]
            for i in slots
            if i != STATIC and signature.arguments[i].list_index < 0
        }
        if not any(map(constants.is_tensor, values)):
            return False
        real = [x for x in leaves((args, kwargs)) if type(x) in DATA and id(x) in constants.tensors]
        targets = [x for x in real if constants.tensors[id(x)][2] in values and can_adopt(x)]
        for x in targets:
            self.writes.adopt(x)
        return bool(targets)

    def record(
        self,
        signature: Recorded,
        operands: list[int],
        lengths: Sequence[int],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Returns what the call would."""
        outcome = signature.outcome
        if outcome.same and not outcome.overwrites and self._is_returned_as_is(signature, args[0]):
            if signature.kind.target.function is Tensor.contiguous and type(args[0]) is Pending:
                self.aliases.note_uncopied(args[0].value, args[0].row_type)
            return args[0]
        is_identity = (
            outcome.same and not outcome.overwrites and signature.kind.target.is_torch_call
        )
        if is_identity and self.weaving and not any(signature.kind.mode[:2]):
            with torch.enable_grad():  # the argument itself would keep its gradient
                return self._recorder.emit(signature.kind.target.function, *args, **kwargs)
        targets: list[Pending | None] = []
        if outcome.overwrites:
            given = pending_in(args, kwargs)
            own = {x.value for x in given}
            on_real = not lengths and any(
                i != STATIC and operands[i] not in own for i in outcome.overwrites
            )
            is_anchored = bool(args) and tracked_anchor(args[0]) is not None
            if signature.kind.target.is_torch_call and (not given or on_real or is_anchored):
                return self._call_at_once(signature, args, kwargs)
            try:
                targets = self._targets(signature, operands, lengths, given)
            except RuntimeError as error:
                name_operation(error, signature.name)
                raise
            for target in targets if self._reader.loans else ():
                if target is not None:
                    self._require_no_array(target)
        if outcome.method == AT_ONCE:
            self._recorder.signatures.at_once[signature] += 1
            return self._call_at_once(signature, args, kwargs)
        if (
            signature.kind.target.is_torch_call or signature.kind.target.is_traced
        ) and not signature.results:  # an answer from the type alone
            return build(outcome.results, iter(()))

        results = self._builder.record_slots(signature, operands, lengths)
        for target, new in zip(targets, results[len(results) - len(targets) :], strict=True):
            if target is not None:
                self.writes.point(target, new)
        return args[0] if outcome.same and targets else build(outcome.results, iter(results))

    def _is_returned_as_is(self, signature: Recorded, x: Any) -> bool:
        """The probe saw a contiguous tensor, in today's dtypes. A view or a weave may differ."""
        if type(x) is PendingGroup:
            return True
        if type(x) is not Pending or self.weaving:
            return False
        return self.changes_nothing(signature) or not self.aliases.may_be_view(x.value)

    def changes_nothing(self, signature: Recorded) -> bool:
        """Whether a call returns its argument whatever the strides, as dropout does in `eval`."""
        outcome, (function, _, is_torch_call, _) = signature.outcome, signature.kind.target
        by_strides = not is_torch_call or function is Tensor.contiguous or function is Tensor.to
        return outcome.same and not (outcome.overwrites or by_strides or self.weaving)

    def _targets(
        self,
        signature: Recorded,
        operands: list[int],
        lengths: Sequence[int],
        given: Sequence[Pending],
    ) -> list[Pending | None]:
        """The pending value in each slot that is written to. None for a copy, such as a list's."""
        starts, targets = first_positions(signature.arguments, lengths), []
        own = {x.value: x for x in given if x.example is self._builder.example}
        for slot in signature.outcome.overwrites:
            target = None
            if slot == STATIC or signature.arguments[slot].list_index < 0:
                value = None if slot == STATIC else operands[starts[slot]]
                target = None if value is None else own.get(value)
                if target is None and (value is None or self._is_real(value, signature, slot)):
                    raise NeedsLoop(
                        "a call that runs later writes to a weight, or to another tensor that "
                        "examples share, which would not see the change. Make a new tensor instead."
                    )
            targets.append(target)
        return targets

    def _require_no_array(self, x: Pending) -> None:
        """In a loop, an array from `.numpy()` would see a write to its tensor."""
        family = self.aliases.family
        if (family(x.value) or x.value) in {family(y.value) or y.value for y in self._reader.loans}:
            raise NeedsLoop(
                "a pending value was written to after .numpy(), whose array would not see the "
                "change. Make a new tensor instead."
            )

    def require_unwritten_arrays(self, used: Iterable[int], index: int | None = None) -> None:
        """A write through `.numpy()` cannot reach the value, which must not be used afterwards.

        With `index`, only that example's arrays are looked at.
        """
        loans, tape = self._reader.loans, self._builder.tape
        self._reader.loans = [x for x in loans if index not in (None, x.example)]
        written = [
            x for x in loans if index in (None, x.example) and x.array.tobytes() != x.numbers
        ]
        if written:
            family, outputs = self.aliases.family, set(used)
            last = {family(x) or x: i for i in range(len(tape)) for x in tape[i].operands}
            last |= {family(x) or x: len(tape) for x in outputs}
        for _, _, value, since, example in written:
            try:
                self.saved.require_unsaved([value])
                if last.get(family(value) or value, -1) >= since:
                    raise NeedsLoop(
                        "the array from a pending value's .numpy() was written to, and the value "
                        "was used afterwards without the change. Write to the tensor, or to a "
                        ".copy()."
                    )
            except NeedsLoop as error:
                name_example(error, example, self._executor.examples)
                raise

    def _is_real(self, value: int, signature: Recorded, slot: int) -> bool:
        return self._builder.constants.is_tensor(value) and signature.arguments[slot].type.numel > 0

    def _call_at_once(self, signature: Recorded, args: Any, kwargs: Any) -> Any:
        """Make a torch call on real tensors, after computing them."""
        example, outcome = self._builder.example, signature.outcome
        example.calls += 1
        if example.calls > self._builder.max_calls:
            raise runaway(self._builder.max_calls)
        given = {id(x): x for x in pending_in(args, kwargs)}
        own = {key: x for key, x in given.items() if x.example is example}
        self._reader.wait_for(list(own.values()))
        if current.journal:
            note(StepRun(signature, Batch(1, ()), ints([example.index])))
        real = {key: materialise(x) for key, x in given.items()}
        before = {key: version(tensor) for key, tensor in real.items()}
        args, kwargs = map_leaves(lambda x: real.get(id(x), x), (args, kwargs or {}))
        if outcome.overwrites:
            self._changes.before_write(tensors_among(args[:1] or kwargs))
        if not outcome.overwrites and statics(outcome.results) == [None]:  # as BatchNorm's does
            self._changes.before_write(tensors_among(statics(signature.structure)))
        with self._reader.outside.entered():
            result = signature.kind.target.function(*args, **kwargs)

        for key, x in own.items():
            if version(real[key]) != before[key]:
                self.take_numbers(x, real[key])
            if result is real[key]:
                return x
            is_viewed = any(shares_memory(y, real[key]) for y in tensors_among(result))
            if is_viewed and tracked_anchor(x) is None:
                self.aliases.lend(x.value, real[key])
        return result

    def take_numbers(self, x: Pending, real: Tensor) -> None:
        """The real tensor that was given in place of a pending value has been written to."""
        is_anchored, constants = tracked_anchor(x) is not None, self._builder.constants
        self.writes.point(x, self._builder.pending(*constants.add_owned(real)))
        if is_anchored:
            constants.tensors.pop(id(real))
            self._builder.become(x, real)


def pending_in(args: Any, kwargs: Any) -> list[Pending]:
    if len(args) < 3 and not kwargs and all(isinstance(x, Tensor | int | float) for x in args):
        return [x for x in args if isinstance(x, Pending)]  # `x += y`, quickly
    return [x for x in leaves((args, kwargs)) if isinstance(x, Pending)]

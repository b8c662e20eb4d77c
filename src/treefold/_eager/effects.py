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
from treefold._record.recorder import SplitCall
from treefold._run.blame import StepRun, name_example, name_operation
from treefold._torch.calls import Args, Kwargs, tensors_among
from treefold._torch.internals import shares_memory, version, view_base, without_function_modes


class Effects:
    def __init__(self, recorder: TorchRecorder, saved: Saved) -> None:
        self._recorder, self.builder, self.reader = recorder, recorder.builder, recorder.reader
        self.aliases, self.writes, self.saved = recorder.aliases, Writes(recorder, saved), saved
        self.changes = Changes(recorder, self.writes)
        self.weaving, self._grad = recorder.weaving, torch.is_grad_enabled()

    def settled(self, root: object, found: Args | None = None) -> Any:
        """Return arguments or results with a pending value for each deferred or adopted tensor.

        `found` are their leaves, if those are at hand.
        """
        changed, writes = {}, bool(self.writes)
        for x in leaves(root) if found is None else found:
            y = resolved(x) if type(x) is Deferred else x
            if type(y) in DATA and (writes or y is not x):
                y = self.writes.stand_in(y)
            if y is not x:
                changed[id(x)] = y
        return map_leaves(lambda x: changed.get(id(x), x), root) if changed else root

    def write_alone(self, signature: Recorded, operands: Sequence[int], x: object) -> bool:
        """Record a write, as in `x += y`, if all it does is change a value that has no views."""
        builder, outcome = self.builder, signature.outcome
        if (
            outcome.overwrites != (0,)
            or outcome.method == AT_ONCE
            or signature.size != 1
            or signature.kind.mode.grad < self._grad
            or not (outcome.same or signature.kind.target.function is Tensor.__setitem__)
            or not (type(x) is Pending and x.example is builder.example and x._value == operands[0])
            or vars(x)
            or builder.is_waiting()
            or self.aliases.owner(x._value) is not None
        ):
            return False
        if self.reader.loans:
            self._require_no_array(x)
        x._value = builder.bind(signature, operands, ())
        builder.note_successor(x._value, operands[0])
        return True

    def prepare_write(self, call: SplitCall) -> bool:
        """Make deferred calls and adopt written tensors. Tell whether to split the call again."""
        if self.builder.has_stand_ins and make_deferred_calls(self.builder, joins=False):
            return True
        constants, args, kwargs = self.builder.constants, call.args, call.kwargs
        if call.signature.kind.target.is_torch_call:
            if not pending_in(args, kwargs):
                return False
            args, kwargs = args[:1], {}  # the rest may be state, such as running statistics
        values = {value for _, value in _written(call) if value is not None}
        if not any(map(constants.is_tensor, values)):
            return False
        real = [x for x in leaves((args, kwargs)) if type(x) in DATA and id(x) in constants.tensors]
        targets = [x for x in real if constants.tensors[id(x)][2] in values and can_adopt(x)]
        for x in targets:
            self.writes.adopt(x)
        return bool(targets)

    def before_tracked_write(self, tensors: Sequence[Tensor]) -> None:
        """Prepare for a write to the first of these real tensors, which may get a history by it.

        That sets its `requires_grad`, which fails the guard of any function that reads it, and
        could not be undone once the guard had shown it.
        """
        with without_function_modes():
            if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors[1:])):
                return
            if (root := view_base(tensors[0])).requires_grad:
                return
        if any(x is root for kind in self._recorder.signatures.kinds() for x in kind.guard.tensors):
            self.changes.before_flag(root, True)

    def record(self, call: SplitCall) -> object:
        """Record a call with its effects, and return what it would."""
        signature, operands, lengths, args, kwargs = call
        outcome, (function, _, is_torch_call, is_traced) = signature.outcome, signature.kind.target
        if outcome.same and not outcome.overwrites:
            if self._is_returned_as_is(signature, args[0]):
                if function is Tensor.contiguous and type(args[0]) is Pending:
                    self.aliases.note_uncopied(args[0]._value, args[0].row_type)
                return args[0]
            if is_torch_call and self.weaving and not any(signature.kind.mode[:2]):
                with torch.enable_grad():  # the argument itself would keep its gradient
                    return self._recorder.emit(function, *args, **kwargs)
        targets: list[Pending | None] = []
        if outcome.overwrites:
            given = pending_in(args, kwargs)
            own = {x._value for x in given}
            on_real = not lengths and any(
                i != STATIC and operands[i] not in own for i in outcome.overwrites
            )
            is_anchored = bool(args) and tracked_anchor(args[0]) is not None
            if is_torch_call and (not given or on_real or is_anchored):
                return self._call_at_once(signature, args, kwargs)
            try:
                targets = self._targets(call, given)
            except RuntimeError as error:
                name_operation(error, signature.name)
                raise
            for target in targets if self.reader.loans else ():
                if target is not None:
                    self._require_no_array(target)
        if outcome.method == AT_ONCE:
            self._recorder.signatures.at_once[signature] += 1
            return self._call_at_once(signature, args, kwargs)
        if (is_torch_call or is_traced) and not signature.results:  # an answer from the type alone
            return build(outcome.results, iter(()))

        results = self.builder.record_slots(signature, operands, lengths)
        for target, new in zip(targets, results[len(results) - len(targets) :], strict=True):
            if target is not None:
                self.writes.point(target, new)
        return args[0] if outcome.same and targets else build(outcome.results, iter(results))

    def _is_returned_as_is(self, signature: Recorded, x: object) -> bool:
        """Tell whether a call surely returns `x`, as it did the contiguous tensor of its probe."""
        if type(x) is PendingGroup:
            return True
        if type(x) is not Pending or self.weaving:
            return False
        return self.changes_nothing(signature) or not self.aliases.may_be_view(x._value)

    def changes_nothing(self, signature: Recorded) -> bool:
        """Tell whether a call returns its argument at any strides, as dropout does in `eval`."""
        outcome, (function, _, is_torch_call, _) = signature.outcome, signature.kind.target
        by_strides = not is_torch_call or function is Tensor.contiguous or function is Tensor.to
        return outcome.same and not (outcome.overwrites or by_strides or self.weaving)

    def _targets(self, call: SplitCall, given: list[Pending]) -> list[Pending | None]:
        """Return the pending value in each written slot, or None for a copy, such as a list's."""
        own = {x._value: x for x in given if x.example is self.builder.example}
        written, is_tensor = _written(call), self.builder.constants.is_tensor
        for slot, value in written:
            is_real = value is not None and value not in own and is_tensor(value)
            if slot == STATIC or (is_real and call.signature.arguments[slot].type.numel > 0):
                raise NeedsLoop(
                    "a call that runs later writes to a weight, or to another tensor that "
                    "examples share, which would not see the change. Make a new tensor instead."
                )
        return [None if value is None else own.get(value) for _, value in written]

    def _require_no_array(self, x: Pending) -> None:
        """Refuse a write to a value whose array from `.numpy()` would see it in a loop."""
        owner = self.aliases.owner
        if (owner(x._value) or x._value) in {owner(y.value) or y.value for y in self.reader.loans}:
            raise NeedsLoop(
                "a pending value was written to after .numpy(), whose array would not see the "
                "change. Make a new tensor instead."
            )

    def require_unwritten_arrays(self, used: Iterable[int], index: int | None = None) -> None:
        """Refuse a value that was used after a write to its `.numpy()`, which cannot reach it.

        `used` are the values that will yet be. With `index`, only that example's arrays count.
        """
        loans, tape = self.reader.loans, self.builder.tape
        self.reader.loans = [x for x in loans if index not in (None, x.example)]
        loans = [x for x in loans if index in (None, x.example)]
        if not (written := [x for x in loans if x.array.tobytes() != x.numbers]):
            return
        owner = self.aliases.owner
        last = {owner(x) or x: i for i in range(len(tape)) for x in tape[i].operands}
        last |= {owner(x) or x: len(tape) for x in used}
        for _, _, value, since, example in written:
            try:
                self.saved.require_unsaved([value])
                if last.get(owner(value) or value, -1) >= since:
                    raise NeedsLoop(
                        "the array from a pending value's .numpy() was written to, and the value "
                        "was used afterwards without the change. Write to the tensor, or to a "
                        ".copy()."
                    )
            except NeedsLoop as error:
                name_example(error, example, self._recorder.evaluator.executor.examples)
                raise

    def _call_at_once(self, signature: Recorded, args: Args, kwargs: Kwargs) -> object:
        """Make a torch call on real tensors, after computing them."""
        example, outcome = self.builder.example, signature.outcome
        example.calls += 1
        if example.calls > self.builder.max_calls:
            raise runaway(self.builder.max_calls)
        given = {id(x): x for x in pending_in(args, kwargs)}
        own = {key: x for key, x in given.items() if x.example is example}
        self.reader.wait_for(list(own.values()))
        if current.journal:
            note(StepRun(signature, Batch(1, ()), ints([example.index])))
        real = {key: materialise(x) for key, x in given.items()}
        before = {key: version(tensor) for key, tensor in real.items()}
        args, kwargs = map_leaves(lambda x: real.get(id(x), x), (args, kwargs))
        if outcome.overwrites:
            self.changes.before_write(tensors_among(args[:1] or kwargs))
            self.before_tracked_write(tensors_among((args, kwargs)))
        elif statics(outcome.results) == [None]:  # as BatchNorm's does
            self.changes.before_write(tensors_among(statics(signature.structure)))
        with self.reader.outside.entered():
            result = signature.kind.target.function(*args, **kwargs)

        for key, x in own.items():
            if version(real[key]) != before[key]:
                self.take_numbers(x, real[key])
            if result is real[key]:
                return x
            is_viewed = any(shares_memory(y, real[key]) for y in tensors_among(result))
            if is_viewed and tracked_anchor(x) is None:
                self.aliases.lend(x._value, real[key])
        return result

    def take_numbers(self, x: Pending, real: Tensor) -> None:
        """Pass on to a pending value a write to the real tensor that was given in its place."""
        is_anchored, constants = tracked_anchor(x) is not None, self.builder.constants
        self.writes.point(x, self.builder.pending(*constants.add_owned(real)))
        if is_anchored:
            constants.tensors.pop(id(real))
            self.builder.become(x, real)


def _written(call: SplitCall) -> list[tuple[int, int | None]]:
    """Return each slot that a call writes to, with its value unless it is static or in a list."""
    signature, operands, lengths, *_ = call
    starts, slots = first_positions(signature.arguments, lengths), signature.arguments
    return [
        (i, operands[starts[i]] if i != STATIC and slots[i].list_index < 0 else None)
        for i in signature.outcome.overwrites
    ]


def pending_in(args: Any, kwargs: Kwargs) -> list[Pending]:
    if len(args) < 3 and not kwargs and all(isinstance(x, Tensor | int | float) for x in args):
        return [x for x in args if isinstance(x, Pending)]  # `x += y`, quickly
    return [x for x in leaves((args, kwargs)) if isinstance(x, Pending)]

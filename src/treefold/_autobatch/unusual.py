"""Record a call that does more than make new values of a fixed size.

It may return lists or its own argument, write to an argument, or be unable to wait.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from treefold._autobatch.aliases import written_into_real
from treefold._autobatch.callee import AT_ONCE, WHOLE, OperationSignature
from treefold._autobatch.pending import Pending, PendingGroup, settle
from treefold._autobatch.structure import leaves, map_leaves
from treefold._engine.arrays import ints
from treefold._engine.blame import name_operation
from treefold._engine.internals import shares_memory, version
from treefold._engine.signature import Batch, Slot, first_positions

if TYPE_CHECKING:
    from treefold._autobatch.recorder import Recorder


def call_on_graph(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a call that works on autograd's graph, which only real tensors are in."""
    if _pending_in(args, kwargs):
        action = "setting an attribute" if function.__name__ == "__set__" else function.__name__
        raise RuntimeError(
            f"{action} cannot be used with a pending value, which is not in autograd's graph yet. "
            "Do it inside a td.batched operation, or on the batch's result."
        )
    return function(*args, **kwargs)


def record_unusual(
    recorder: "Recorder",
    signature: OperationSignature,
    operands: list[int],
    lengths: list[int],
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    outcome, example = signature.outcome, recorder.example
    assert example is not None
    if outcome.same and not outcome.overwrites and _is_returned_as_is(recorder, args[0]):
        return args[0]
    targets: list[Pending | None] = []
    if outcome.overwrites:
        if signature.callee.lifted and not _pending_in(args, kwargs):
            return _call_at_once(recorder, signature, args, kwargs)
        targets = _targets(recorder, signature, operands, lengths, _pending_in(args, kwargs))
    if outcome.method == AT_ONCE:
        return _call_at_once(recorder, signature, args, kwargs)
    if signature.callee.lifted and not signature.results:  # an answer from the type alone
        return signature.package([])

    results = _add(recorder, signature, operands, lengths)
    for target, new in zip(targets, results[len(results) - len(targets) :], strict=True):
        if target is not None:
            _repoint(target, new)
    return args[0] if outcome.same and targets else signature.package(results)


def _pending_in(args: Any, kwargs: Any) -> list[Pending]:
    if len(args) < 3 and not kwargs and all(isinstance(x, Tensor | int | float) for x in args):
        return [x for x in args if isinstance(x, Pending)]  # `x += y`, quickly
    return [x for x in leaves((args, kwargs)) if isinstance(x, Pending)]


def _is_returned_as_is(recorder: "Recorder", x: Any) -> bool:
    """The probe saw a contiguous tensor, with the dtypes of today. A view or a weave may differ."""
    if type(x) is PendingGroup:
        return True
    return type(x) is Pending and x.value not in recorder.aliases and not recorder.weaving


def _add(
    recorder: "Recorder", signature: OperationSignature, operands: list[int], lengths: list[int]
) -> list[Pending]:
    example, slots = recorder.example, signature.results
    assert example is not None
    if not signature.returns_lists:
        first = recorder.tape.add_call(
            signature.number, example.index, operands, lengths, len(slots)
        )
        return recorder.pool.take_all(example, signature.types, first)
    *starts, size = first_positions(slots, lengths)
    first = recorder.tape.add_call(signature.number, example.index, operands, lengths, size)

    def result(slot: Slot, value: int) -> Pending:
        if slot.list_index < 0:
            return recorder.pool.take(example, slot.type, value)
        return recorder.group(slot.type, range(value, value + lengths[slot.list_index]))

    return [result(slot, first + start) for slot, start in zip(slots, starts, strict=True)]


def _targets(
    recorder: "Recorder",
    signature: OperationSignature,
    operands: list[int],
    lengths: list[int],
    given: Sequence[Pending],
) -> list[Pending | None]:
    """The pending value in each slot that is written to. None for a copy, such as a list's."""
    starts, targets = first_positions(signature.arguments, lengths), []
    own = {x.value: x for x in given if x.example is recorder.example}
    try:
        for slot in signature.outcome.overwrites:
            target = None
            if slot == WHOLE or signature.arguments[slot].list_index < 0:
                value = None if slot == WHOLE else operands[starts[slot]]
                if value is not None and (target := own.get(value)) is not None:
                    recorder.aliases.require_alone(target)
                elif value is None or recorder.constants.is_tensor(value):
                    raise written_into_real()
            targets.append(target)
    except RuntimeError as error:
        name_operation(error, signature.name)
        raise
    return targets


def _repoint(x: Pending, new: Pending) -> None:
    x.value = new.value
    if isinstance(x, PendingGroup):
        with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):  # as the write was
            rows = x.example.recorder.tracer.record(Tensor.unbind, (new,), None)
        x.members = [row.value for row in rows]


def _call_at_once(
    recorder: "Recorder", signature: OperationSignature, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Make a torch call on real tensors, after computing them."""
    example, given = recorder.example, {id(x): x for x in _pending_in(args, kwargs)}
    assert example is not None
    recorder.wait_for([x for x in given.values() if x.example is example])
    if observe := recorder.executor.observer:
        observe(signature, Batch(1, ()), ints([example.index]))
    real = {key: settle(x) for key, x in given.items()}
    versions = {key: version(tensor) for key, tensor in real.items()}
    args, kwargs = map_leaves(lambda x: real.get(id(x), x), (args, kwargs))
    result = signature.callee.function(*args, **kwargs)

    for key, x in given.items():
        if x.example is not example:
            continue
        if version(real[key]) != versions[key]:
            x.value = recorder.constants.add(real[key])[1]
            if isinstance(x, PendingGroup):
                x.members = recorder.constants.add_rows(real[key])[1]
        if result is real[key]:
            return x
        if isinstance(result, Tensor) and shares_memory(result, real[key]):
            recorder.constants.add(real[key])  # so that a write through this view raises
    return result

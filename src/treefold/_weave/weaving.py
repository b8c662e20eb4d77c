"""Record examples into a weave, and refuse to if it would freeze something that should vary."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from treefold._ir.containers import map_leaves
from treefold._ir.ragged import is_group
from treefold._ir.tape import EXAMPLE
from treefold._ir.values import Value, ValueGroup, materialise, with_packed_lists
from treefold._ops.signature import Recorded
from treefold._ops.target import Target
from treefold._record.pending import Pending, PendingGroup
from treefold._record.recorder import Recorder
from treefold._run.blame import name_example
from treefold._torch.mode import Mode, current_mode
from treefold._torch.random_state import RandomState, watch_other_threads
from treefold._weave.flags import flags_read
from treefold._weave.names import Derived, Name, Namer
from treefold._weave.weave import Precision, Weave


def weave_one(recorder: Recorder, function: partial[Any], index: int = 0) -> Weave:
    """The weave of `function()`. Errors name it as the example with this index."""
    device = recorder.setting.device
    before, others_ran = RandomState.capture(device), watch_other_threads()
    with flags_read(_modules(recorder, function), recorder) as read:
        (result,) = _record(recorder, lambda _: function(), [index])
    with _blaming(recorder, index):
        drew = RandomState.capture(device) != before
        if drew and others_ran():
            warnings.warn(
                "random numbers were drawn during a weave, perhaps by another thread. If the "
                "example drew them outside an operation, the weave will repeat them forever.",
                stacklevel=2,
            )
        elif drew and not recorder.signatures.prober.initialised_weights:
            raise RuntimeError(
                "the example drew random numbers outside an operation, and a weave would repeat "
                "them forever. Draw them inside a td.batched operation, or do without weaves."
            )
        if recorder.weights.were_read:
            raise RuntimeError(
                "the example reads the value of a weight, and a weave would freeze it. "
                "Read it inside a td.batched operation, or do without weaves."
            )
        weave = pack(recorder, result, read.values())
    weave._calls.table[:, EXAMPLE] = 0
    return weave


def weave_batch(recorder: Recorder, function: partial[Any], items: Sequence[Any]) -> Weave:
    """One weave of a batch that is to run once, so random draws are fine. Flags are not."""
    with flags_read(_modules(recorder, function, items), recorder) as read:
        weave = weave_together(recorder, lambda i: function(items[i]), range(len(items)))
    if read or recorder.weights.were_read:
        raise RuntimeError("the examples read the model's state, which may change before they run")
    return weave


def weave_together(recorder: Recorder, function: Callable[[int], Any], indices: range) -> Weave:
    """One weave of several examples, without asking what it freezes."""
    weave = pack(recorder, _record(recorder, function, indices))
    weave._calls.table[:, EXAMPLE] -= indices.start
    weave._size = len(indices)
    return weave


def pack(recorder: Recorder, result: Any, read: Iterable[tuple[nn.Module, bool]] = ()) -> Weave:
    """The recorder's tape as a weave. The result has `Value`s in place of its tensors."""
    constants, tape = recorder.builder.constants, recorder.builder.tape
    recorder.evaluator.require_unchanged_constants()
    namer, weights = Namer(recorder.namespace, recorder.weights), []
    for tensor, _, value, _ in constants.tensors.values():
        if isinstance(name := namer.part(tensor), Name | Derived):
            weights.append((value, name))
            constants.remove(value)
    signatures = tuple(map(namer.signature, cast(list[Recorded], tape.signatures)))
    flags = tuple([(namer.target(Target(module)), flag) for module, flag in read])
    precision = Precision(recorder.setting.dtype, current_mode().autocast)
    result = with_packed_lists(result)
    return Weave(tape.calls(), signatures, constants.drain(), weights, flags, result, precision)


def _modules(recorder: Recorder, call: partial[Any], items: Sequence[Any] = ()) -> list[nn.Module]:
    """Those of the model, and those among the arguments and what these hold directly."""
    given = [*call.args, *call.keywords.values(), *items]
    given += gc.get_referents(*given)
    tops = [x for x in given if issubclass(type(x), nn.Module)]
    return recorder.namespace.reachable_modules() + [x for top in tops for x in top.modules()]


def _record(recorder: Recorder, function: Callable[[int], Any], indices: Iterable[int]) -> Any:
    def store(x: Any) -> Any:
        if isinstance(x, Pending) and x.example is recorder.builder.example:
            group = type(x) is PendingGroup
            return ValueGroup(x.member_type, x.members) if group else Value(x.row_type, x.value)
        if type(x) in (int, float) or not isinstance(x := materialise(x), Tensor):
            return x
        constants = recorder.builder.constants
        return ValueGroup(*constants.add_rows(x)) if is_group(x) else Value(*constants.add(x))

    # Gradients stay on, so that a weave made under no_grad can be trained on.
    with Mode(grad=True, autocast=current_mode().autocast).entered():
        return recorder.run(
            lambda index: map_leaves(store, recorder.settled(function(index))), indices
        )


@contextmanager
def _blaming(recorder: Recorder, index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if error is not recorder.evaluator.failure:
            name_example(error, index, recorder.evaluator.executor.examples)
        raise

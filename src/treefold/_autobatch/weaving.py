"""Make a weave, and refuse to if it would freeze something that should vary."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from treefold._autobatch.callee import Callee, OperationSignature, closed_over
from treefold._autobatch.constants import type_of
from treefold._autobatch.context import context
from treefold._autobatch.directory import Directory, global_name
from treefold._autobatch.pending import Pending, settle
from treefold._autobatch.recorder import Recorder
from treefold._autobatch.results import Stored
from treefold._autobatch.spec import Spec, Whole, map_spec
from treefold._autobatch.structure import map_leaves
from treefold._autobatch.weave import Name, Portable, Precision, Weave, check_flags, map_shared
from treefold._engine.mode import Mode, current_mode
from treefold._engine.rehearsal import RandomState
from treefold._engine.signature import RowType
from treefold._engine.tape import Tape

_flag_lock = threading.RLock()


def weave(recorder: Recorder, function: Callable[[], Any]) -> Weave:
    """Record `function()`. Call it as the recorder's example."""
    before = RandomState.capture(recorder.setting.device)
    # Gradients stay on, so that a weave made under no_grad can be trained on.
    with (
        Mode(grad=True, autocast=current_mode().autocast).entered(),
        _flags_read(recorder) as flags,
    ):
        result = function()
    drew = RandomState.capture(recorder.setting.device) != before
    if drew and not recorder.prober.initialised_weights:
        raise RuntimeError(
            "the example drew random numbers outside an operation, and a weave would repeat them "
            "forever. Draw them inside a td.batched operation, or do without weaves."
        )

    def store(x: Any) -> Any:
        if type(x) is Pending and x.example is recorder.example:
            return Stored(x.row_type, x.value)
        return Stored(*recorder.constants.add(settle(x))) if isinstance(x, Tensor) else x

    named = [(_name(recorder.directory, Callee(module)), flag) for module, flag in flags.values()]
    return _pack(recorder, map_leaves(store, result), tuple(named))


def convert(recorder: Recorder, old: Weave) -> Weave:
    """The same calls, with the dtypes they have under the current float dtype and autocast."""
    directory, tape, autocast = recorder.directory, recorder.tape, current_mode().autocast
    check_flags(old, directory)
    types: dict[int, RowType] = {}
    for values, rows in old._constants:
        for value, row in zip(values.tolist(), rows, strict=True):
            types[value] = recorder.constants.restore(value, row)
    for value, name in old._weights:
        types[value] = recorder.constants.restore(value, name.find(directory))

    signatures = [portable.bind(directory, Mode(grad=True)) for portable in old._signatures]
    for number, _, first, operands, lengths in Tape.replay(signatures, old._calls):
        signature = signatures[number]
        now = iter([types[value] for value in operands])
        spec = map_spec(lambda x: next(now) if type(x) is RowType else x, signature.spec)  # noqa: B023
        mode = signature.mode
        if mode.autocast == old._precision.autocast:
            mode = mode._replace(autocast=autocast)
        tape.values = first  # so that every value keeps its number
        new, _ = recorder.add(number, signature.callee, spec, mode, list(operands), list(lengths))
        types.update(enumerate((slot.type for slot in new.results), first))
    tape.values = old._calls.values
    result = map_leaves(
        lambda x: Stored(types[x.value], x.value) if type(x) is Stored else x, old._result
    )
    for value, _ in old._weights:
        recorder.constants.remove(value)
    converted = _pack(recorder, result, old._flags)
    converted._weights = old._weights
    return converted


def _pack(recorder: Recorder, result: Any, flags: tuple[tuple[Name, bool], ...]) -> Weave:
    directory, constants = recorder.directory, recorder.constants
    recorder.check_constants()
    weights = []
    for tensor, _, value, _ in constants.tensors.values():
        if isinstance(name := _by_name(directory, tensor), Name):
            weights.append((value, name))
            constants.remove(value)

    def portable(signature: Any) -> Portable:
        assert isinstance(signature, OperationSignature)
        callee = signature.callee
        spec = map_spec(name_whole, signature.spec)
        return Portable(
            _name(directory, callee), callee.label, spec, signature.outcome, signature.mode
        )

    def name_whole(part: Spec) -> Spec:
        if type(part) is not Whole:
            return part
        return Whole(map_shared(lambda x: _by_name(directory, x), part.value))

    signatures = tuple(map(portable, recorder.tape.signatures))
    precision = Precision(recorder.setting.dtype, current_mode().autocast)
    calls = recorder.tape.calls()
    return Weave(calls, signatures, constants.drain(), weights, flags, result, precision)


def _name(directory: Directory, callee: Callee) -> Name:
    function = callee.function
    path = directory.name(function)
    text = global_name(callee) if path is None else callee.label or path
    # One that was made on the fly around this model's weights must not serve a copy of the model.
    tied = path is None and any(
        directory.name(x) is not None for x in closed_over(function).values()
    )
    if tied or directory.find(text) != [function]:
        return Name(text, function, directory.root)
    return Name(text)


def _by_name(directory: Directory, x: Any) -> Any:
    """A part of the model as its name. Anything else as it is, unless it needs a gradient."""
    if not isinstance(x, Tensor):
        known = callable(x) and directory.name(x) is not None
        return _name(directory, Callee(x)) if known or isinstance(x, nn.Module) else x
    if (name := directory.name(x)) is not None:
        return Name(name)
    if x.requires_grad:
        raise RuntimeError(
            f"the example uses a {type_of(x)} tensor that needs a gradient but is no parameter of "
            "the model, and a weave would freeze it. Compute it inside a td.batched operation."
        )
    return x


@contextmanager
def _flags_read(recorder: Recorder) -> Iterator[dict[int, tuple[nn.Module, bool]]]:
    """Collect the modules whose `training` the example's own code reads.

    For the time being every module has a property in front of the flag. It gives the true value,
    so other threads notice nothing.
    """
    seen: dict[int, tuple[nn.Module, bool]] = {}

    def get(module: nn.Module) -> bool:
        if "training" not in vars(module):
            raise AttributeError("training")
        flag: bool = vars(module)["training"]
        if context.recorder is recorder:
            seen[id(module)] = module, flag
        return flag

    with _flag_lock:
        outer = vars(nn.Module).get("training")
        nn.Module.training = property(get, lambda module, flag: vars(module).update(training=flag))  # type: ignore[assignment]
        try:
            yield seen
        finally:
            if outer is None:
                del nn.Module.training
            else:
                nn.Module.training = outer

"""Make a weave, and refuse to if it would freeze something that should vary."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from treefold._autobatch.callee import Callee, OperationSignature, closed_over
from treefold._autobatch.constants import type_of
from treefold._autobatch.context import context
from treefold._autobatch.directory import Directory, global_name
from treefold._autobatch.pending import Pending, PendingGroup, Stored, StoredGroup, settle
from treefold._autobatch.recorder import Recorder
from treefold._autobatch.spec import Spec, Whole, map_spec, with_types
from treefold._autobatch.structure import map_leaves
from treefold._autobatch.weave import (
    Derived,
    Name,
    Portable,
    Precision,
    TorchName,
    Weave,
    check_flags,
    map_shared,
)
from treefold._engine.mode import Mode, current_mode
from treefold._engine.ragged import is_group
from treefold._engine.rehearsal import RandomState
from treefold._engine.signature import RowType, first_positions
from treefold._engine.tape import EXAMPLE, Tape

_flag_lock = threading.RLock()


def weave(recorder: Recorder, function: Callable[[], Any]) -> Weave:
    """Record `function()`. Call it as the recorder's example."""
    with recorder.aside(None):
        before = RandomState.capture(recorder.setting.device)
    # Gradients stay on, so that a weave made under no_grad can be trained on.
    with (
        Mode(grad=True, autocast=current_mode().autocast).entered(),
        _flags_read(recorder) as flags,
    ):
        result = function()

    with recorder.aside(None):
        drew = RandomState.capture(recorder.setting.device) != before
        if drew and not recorder.prober.initialised_weights:
            raise RuntimeError(
                "the example drew random numbers outside an operation, and a weave would repeat "
                "them forever. Draw them inside a td.batched operation, or do without weaves."
            )
        if recorder.weights.were_read:
            raise RuntimeError(
                "the example reads the value of a weight, and a weave would freeze it. "
                "Read it inside a td.batched operation, or do without weaves."
            )
        directory = recorder.directory
        named = [(_name(directory, Callee(module)), flag) for module, flag in flags.values()]
        packed = _pack(recorder, map_leaves(partial(_store, recorder), result), tuple(named))
    packed._calls.table[:, EXAMPLE] = 0
    return packed


def _store(recorder: Recorder, x: Any) -> Any:
    if isinstance(x, Pending) and x.example is recorder.example:
        if type(x) is PendingGroup:
            return StoredGroup(x.member_type, x.members)
        return Stored(x.row_type, x.value)
    if not isinstance(x := settle(x), Tensor):
        return x
    if is_group(x):
        return StoredGroup(*recorder.constants.add_rows(x))
    return Stored(*recorder.constants.add(x))


def weave_together(recorder: Recorder, function: Callable[[int], Any], count: int) -> Weave:
    """One weave of a batch that is to run once, so random draws are fine. Flags are not."""

    def record(index: int) -> Any:
        result = function(index)
        with recorder.aside(None):
            return map_leaves(partial(_store, recorder), result)

    with _flags_read(recorder) as flags:
        packed = bundle(recorder, record, range(count))
    if flags or recorder.weights.were_read:
        raise RuntimeError("the examples read the model's state, which may change before they run")
    return packed


def bundle(recorder: Recorder, function: Callable[[int], Any], indices: range) -> Weave:
    """One weave of several examples, whose results hold only `Stored` values."""
    with Mode(grad=True, autocast=current_mode().autocast).entered():
        _, results = recorder.run(function, indices)
    packed = _pack(recorder, results, ())
    packed._calls.table[:, EXAMPLE] -= indices.start
    packed._size = len(indices)
    return packed


def convert(recorder: Recorder, old: Weave) -> Weave:
    """The same calls, with the dtypes they have under the current float dtype and autocast."""
    with recorder.aside(None):
        check_flags(old, recorder.directory)
        types = _replay(recorder, old)

        def retyped(x: Any) -> Any:
            if type(x) is StoredGroup:
                return StoredGroup(
                    _type_of(x.members, x.member_type, types, old, recorder), x.members
                )
            return Stored(types[x.value], x.value) if type(x) is Stored else x

        for value, _ in old._weights:
            recorder.constants.remove(value)
        converted = _pack(recorder, map_leaves(retyped, old._result), old._flags)
    converted._weights, converted._size = old._weights, old._size
    return converted


def _replay(recorder: Recorder, old: Weave) -> dict[int, RowType]:
    """Record a weave's calls again, under the same numbers. Return the type of each value."""
    directory, tape, autocast = recorder.directory, recorder.tape, current_mode().autocast
    types: dict[int, RowType] = {}
    for values, rows in old._constants:
        for value, row in zip(values.tolist(), rows, strict=True):
            types[value] = recorder.constants.restore(value, row)
    for value, name in old._weights:
        types[value] = recorder.constants.restore(value, name.find(directory))

    signatures = [portable.bind(directory, Mode(grad=True)) for portable in old._signatures]
    for number, example, first, operands, lengths in Tape.replay(signatures, old._calls):
        signature = signatures[number]
        edges = pairwise(first_positions(signature.arguments, lengths))
        now = [
            _type_of(operands[start:stop], slot.type, types, old, recorder)
            for slot, (start, stop) in zip(signature.arguments, edges, strict=True)
        ]
        spec, mode = with_types(signature.spec, iter(now)), signature.call_mode
        if mode.autocast == old._precision.autocast:
            mode = mode._replace(autocast=autocast)
        call = [list(operands), list(lengths)]
        new = recorder.signature((number, spec), signature.callee, spec, mode, call[0], call[1])
        starts = first_positions(new.results, lengths)
        tape.values = first
        tape.add_call(new.number, example, call[0], call[1], starts[-1])
        for slot, (start, stop) in zip(new.results, pairwise(starts), strict=True):
            types.update(dict.fromkeys(range(first + start, first + stop), slot.type))
    tape.values = old._calls.values
    return types


def _type_of(
    values: Sequence[int],
    before: RowType,
    types: dict[int, RowType],
    old: Weave,
    recorder: Recorder,
) -> RowType:
    """The new type of a value or of a list's members."""
    found = {types[value] for value in values}
    if len(found) > 1:
        raise TypeError(f"the members of a list must have one type, not {found}")
    if found:
        return found.pop()
    follows_model = before.dtype == old._precision.dtype
    return RowType(before.shape, recorder.setting.dtype) if follows_model else before


def _pack(recorder: Recorder, result: Any, flags: tuple[tuple[Name, bool], ...]) -> Weave:
    constants = recorder.constants
    recorder.evaluation.require_unchanged_constants()
    weights = []
    for tensor, _, value, _ in constants.tensors.values():
        if isinstance(name := _by_name(recorder, tensor), Name | Derived):
            weights.append((value, name))
            constants.remove(value)

    def portable(signature: Any) -> Portable:
        assert isinstance(signature, OperationSignature)
        callee, spec = signature.callee, _named(recorder, signature.spec)
        name = TorchName(callee.function) if callee.lifted else _name(recorder.directory, callee)
        return Portable(name, callee.label, spec, signature.outcome, signature.call_mode)

    signatures = tuple(map(portable, recorder.tape.signatures))
    precision = Precision(recorder.setting.dtype, current_mode().autocast)
    calls = recorder.tape.calls()
    return Weave(calls, signatures, constants.drain(), weights, flags, result, precision)


def _named(recorder: Recorder, spec: Spec) -> Spec:
    """The spec with names in place of the model's parts."""
    by_name = partial(_by_name, recorder)
    return map_spec(lambda x: Whole(map_shared(by_name, x.value)) if type(x) is Whole else x, spec)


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


def _by_name(recorder: Recorder, x: Any) -> Any:
    """A part of the model as its name. Anything else as it is, unless it needs a gradient."""
    directory = recorder.directory
    if not isinstance(x, Tensor):
        known = callable(x) and directory.name(x) is not None
        return _name(directory, Callee(x)) if known or isinstance(x, nn.Module) else x
    if (name := directory.name(x)) is not None:
        return Name(name)
    if recipe := recorder.weights.recipe(x):
        if not recorder.weights.whole(x):
            raise RuntimeError(
                "the example writes to a tensor that it computed from weights, and a weave would "
                "freeze the result. Make a new tensor instead."
            )
        function, spec = TorchName(recipe.function), _named(recorder, recipe.spec)
        return Derived(recipe._replace(function=function, spec=spec))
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

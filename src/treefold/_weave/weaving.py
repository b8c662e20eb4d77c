"""Record examples into a weave, and refuse to if it would freeze something that should vary."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from treefold._device.random_state import RandomState, watch_other_threads
from treefold._eager.recorder import EagerRecorder
from treefold._ir.containers import map_leaves
from treefold._ir.outcome import NeedsLoop
from treefold._ir.tape import EXAMPLE, Tape
from treefold._ir.values import Value, ValueGroup, materialise, with_packed_lists
from treefold._ops.kind import Recorded
from treefold._ops.namespace import Namespace
from treefold._ops.target import Target
from treefold._ragged.ragged import is_group
from treefold._record.pending import Pending, PendingGroup
from treefold._run.blame import name_example
from treefold._state.places import Generator
from treefold._state.reach import Reach
from treefold._state.snapshot import Change, Snapshot
from treefold._state.usage import Purpose
from treefold._torch.mode import Mode, current_mode
from treefold._weave.lookups import AttributeLog, noting_lookups
from treefold._weave.names import Derived, Name, Namer
from treefold._weave.reads import Checksums, ModelState, has_only_grown
from treefold._weave.weave import Invocation, Origin, Precision, Weave

Weaver = Callable[[], EagerRecorder]


def weave_one(weaver: Weaver, namespace: Namespace, call: Invocation, index: int = 0) -> Weave:
    """Record one example as a weave. Errors name it as the example with this index.

    An example whose calls cannot stand for it, as when it counts its runs, gives a weave that only
    holds it. It is tried twice, since its first run may just fill a cache.
    """
    function, undo = call.of(namespace.root), list[Change]()
    given = _given(namespace, [*call.args, *call.kwargs.values()])
    weave, obstacle = None, ""
    for _ in range(2):
        state = ModelState.of(namespace)
        try:
            with weaver() as recorder:
                (weave, lookups), obstacle = _weave_one(recorder, state, given, function, index), ""
        except NeedsLoop as signal:
            weave, obstacle = None, str(signal)
        changes = state.snapshot.changes()
        if any(issubclass(type(x.place.holder), Generator) for x in changes) and weave:
            with _blaming(recorder, index):
                raise RuntimeError(_DREW)
        if lasting := [x for x in changes if not has_only_grown(x)]:
            obstacle = obstacle or f"the example changes {state.snapshot.name(lasting[0])!r}"
        if unseen := state.snapshot.reach.unwatched or "a lazy module" * state.has_initialised():
            obstacle = obstacle or f"the example may use {unseen}"
        undo[:0] = changes
        state.catch_up(changes, by_examples=True)
        if not obstacle or not _undo(given, given.changes()):
            break
    if weave is None or obstacle:
        _undo(state.snapshot, undo)
        weave = Weave(Tape().calls(), (), [], [], (), None, Precision(recorder.setting.dtype, ()))
        weave._obstacle = obstacle
    else:
        weave._reads = _reads(recorder, state, lookups)
    if not given.changes():
        weave._origin = Origin(call, list(given.items()))
    return weave


def _weave_one(
    recorder: EagerRecorder, state: ModelState, given: Snapshot, run: Callable[[], object], i: int
) -> tuple[Weave, AttributeLog]:
    device = recorder.setting.device
    before, others_ran = RandomState.capture(device), watch_other_threads()
    with _noting(recorder, state, given) as lookups:
        (result,) = _record(recorder, lambda _: run(), [i])
    with _blaming(recorder, i):
        drew = RandomState.capture(device) != before
        if drew and others_ran():
            raise NeedsLoop("the example, or another thread, drew random numbers")
        if drew and not recorder.signatures.has_initialised_weights:
            raise RuntimeError(_DREW)
        if recorder.weights.were_read:
            raise RuntimeError(
                "the example reads the value of a weight, and a weave would freeze it. "
                "Read it inside a td.batched operation, or do without weaves."
            )
        weave = pack(recorder, result, _flags(lookups))
    weave._calls.table[:, EXAMPLE] = 0
    return weave, lookups


_DREW = (
    "the example drew random numbers outside an operation, and a weave would repeat them forever. "
    "Draw them inside a td.batched operation, or do without weaves."
)


def weave_batch(recorder: EagerRecorder, function: partial[object], items: list[object]) -> Weave:
    """Record a batch as one weave. It is to run only once, so it may draw random numbers.

    If it raises, all that the examples did is undone, so that they can run with the model instead.
    """
    state = ModelState.of(recorder.namespace)
    given = _given(recorder.namespace, [*items, *function.keywords.values()])
    try:
        with _noting(recorder, state, given) as lookups:
            weave = weave_together(recorder, lambda i: function(items[i]), range(len(items)))
    finally:
        changes = [(x, x.changes()) for x in (state.snapshot, given)]
        for snapshot, own in changes:
            _undo(snapshot, own)
    if _flags(lookups) or recorder.weights.were_read or any(own for _, own in changes):
        raise RuntimeError("the examples use the model's state, which may change before they run")
    weave._reads = _reads(recorder, state, lookups)
    return weave


def _noting(
    recorder: EagerRecorder, state: ModelState, given: Snapshot
) -> AbstractContextManager[AttributeLog]:
    """Open a block that logs the model's attributes that are read, and all modules' flags."""
    recorder.isolation.may_seed |= state.snapshot.reach.usage.seeds
    reached = [x for y in (state.snapshot.reach, given.reach) for x in y.modules + y.lazy]
    tops = [*recorder.namespace.modules(), *reached]
    modules = [x for top in tops for x in top.modules() if "training" in vars(x)]
    flags = {id(x): (x, {"training"}) for x in modules}
    return noting_lookups((flags | state.attributes).values(), recorder)


def _flags(lookups: AttributeLog) -> list[tuple[nn.Module, bool]]:
    """List each module whose training flag was read, with the flag's value."""
    found = [x for (_, name), x in lookups.read.items() if name == "training"]
    return [(x, bool(flag)) for x, flag in found if isinstance(x, nn.Module)]


def _reads(recorder: EagerRecorder, state: ModelState, lookups: AttributeLog) -> Checksums:
    """Return checksums of what was read, but for training flags, which a weave keeps itself."""
    flags = {(id(module), "training") for module, _ in _flags(lookups)}
    return state.reads(
        lookups.read.keys() - flags | lookups.written, recorder.traced_calls.has_inlined
    )


def _given(namespace: Namespace, arguments: Sequence[object]) -> Snapshot:
    """Take a snapshot of an example's own data, without the parts of the model that it holds."""
    of_model = ModelState.of(namespace).snapshot.reach.found
    snapshot = Snapshot(Reach(Purpose.ARGUMENTS, [of_model]))
    snapshot.add(arguments)
    return snapshot


def _undo(snapshot: Snapshot, changes: Sequence[Change]) -> bool:
    """Undo what can be undone, and say whether that is all."""
    snapshot.undo(possible := [x for x in changes if snapshot.can_undo([x])])
    return len(possible) == len(changes)


def weave_together(recorder: EagerRecorder, run: Callable[[int], object], indices: range) -> Weave:
    """Record several examples as one weave, without checking what it freezes."""
    weave = pack(recorder, _record(recorder, run, indices))
    weave._calls.table[:, EXAMPLE] -= indices.start
    weave._size = len(indices)
    return weave


def pack(
    recorder: EagerRecorder, result: object, read: Iterable[tuple[nn.Module, bool]] = ()
) -> Weave:
    """Make a weave of the recorder's tape. The result holds `Value`s in place of tensors."""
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


def _record(recorder: EagerRecorder, run: Callable[[int], object], indices: Iterable[int]) -> Any:
    """Run examples, and list their results with a `Value` in place of each tensor."""

    def store(x: object) -> object:
        if isinstance(x, Pending) and x.example is recorder.builder.example:
            group = type(x) is PendingGroup
            return ValueGroup(x.member_type, x.members) if group else Value(x.row_type, x._value)
        if type(x) in (int, float) or not isinstance(x := materialise(x), Tensor):
            return x
        constants = recorder.builder.constants
        return ValueGroup(*constants.add_rows(x)) if is_group(x) else Value(*constants.add(x))

    # Gradients stay on, so that a weave made under no_grad can be trained on.
    with Mode(grad=True, autocast=current_mode().autocast).entered():
        return recorder.run(lambda index: map_leaves(store, recorder.settled(run(index))), indices)


@contextmanager
def _blaming(recorder: EagerRecorder, index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if error is not recorder.evaluator.failure:
            name_example(error, index, recorder.evaluator.executor.examples)
        raise

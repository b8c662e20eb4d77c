"""Prepare for a write to real memory, which the calls that were recorded before must not see.

Calls run later than they are made. A tensor that they stack is copied before it changes. For one
that they read where it is, such as a weight, all the calls that wait are run first.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from treefold._eager.aliases import REAL
from treefold._eager.deferred import make_deferred_calls
from treefold._eager.torch_recorder import TorchRecorder
from treefold._eager.writes import Writes
from treefold._ir.outcome import AT_ONCE, NeedsLoop
from treefold._ir.signature import Signature
from treefold._ir.structure import statics
from treefold._ops.kind import Recorded
from treefold._record.pending import Pending
from treefold._torch.facts import facts
from treefold._torch.internals import SET_DATA, tensors_among, without_function_modes


def writes_in_place(func: Callable[..., Any], kwargs: dict[str, Any] | None) -> bool:
    """Whether a torch call changes a tensor that it is given, to judge by its names."""
    if facts(func).in_place:
        return True
    return bool(kwargs and ("out" in kwargs or kwargs.get("inplace")))


class Changes:
    def __init__(self, recorder: TorchRecorder, writes: Writes) -> None:
        self._builder, self._signatures = recorder.builder, recorder.signatures
        self._reader, self._weights, self._aliases = (
            recorder.reader,
            recorder.weights,
            recorder.aliases,
        )
        self._writes, self._weaving = writes, recorder.weaving
        self._unversioned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """Memory that `.data` was taken of, so that its version may miss a write."""
        self._read: set[UntypedStorage] = set()  # by calls that may be waiting
        self._known: list[Signature] = []
        self._count, self._families = 0, set[Hashable]()  # of the signatures that `_read` covers

    def note_data(self, x: Tensor) -> None:
        """The example has taken `.data` of a real tensor."""
        self._unversioned.update(_storages([x]))

    def before_call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        """Call it before a call on real tensors for which `writes_in_place` holds."""
        if func == SET_DATA:
            self.note_data(args[0])
        elif facts(func).works_on_graph:
            return
        if kwargs.get("out") is not None:
            self.before_write(tensors_among(kwargs["out"]))
        elif args and isinstance(args[0], Tensor):
            self.before_write(args[:1])
        else:  # such as an optimiser's kernel, which writes to several lists
            self.before_write(tensors_among((args, kwargs)))

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        """Call it before any write to the memory of these real tensors."""
        for x in tensors:
            for storage in _storages([x]):
                is_unversioned = storage in self._unversioned
                stacked = self._builder.constants.release(storage)
                self._writes.require_unshared(storage, stacked, is_unversioned)
                if self.is_read(storage):
                    self._run_readers()
                if is_unversioned:
                    self._reader.isolation.before_uncounted_write(x)
                    self._weights.before_uncounted_write(x)

    def before_flag(self, x: Tensor, requires_grad: bool) -> None:
        """Calls read a real tensor's flag when they run, so it must not change while they wait."""
        with without_function_modes():
            if x.requires_grad == requires_grad:
                return
            is_weight = self._weights.static(x) and not self._weights.recipe(x)
        if requires_grad and not is_weight:  # so far they have a copy
            for storage in _storages([x]):
                self._builder.constants.copy_borrowed(storage)
            self._builder.constants.tensors.pop(id(x), None)
        else:
            self._run_waiting_calls()

    def is_read(self, storage: UntypedStorage) -> bool:
        """Whether a call that may be waiting reads this memory where it is."""
        if (signatures := self._builder.tape.signatures) is not self._known:
            self._known, self._count = signatures, 0
            self._read, self._families = set(), set()
        for signature in signatures[self._count :]:
            if (family := signature.family or signature) not in self._families:
                self._families.add(family)
                self._read.update(_storages(_read_in_place(cast(Recorded, signature))))
        self._count = len(signatures)
        return storage in self._read

    def require_current_reads(self) -> None:
        """Calls that read real memory where it is would miss what its stand-in was given."""
        if any(map(self.is_read, self._writes.adopted_memory())):
            raise NeedsLoop(
                "a pending value was written into a tensor that an operation reads through self "
                "or a closure. Pass that tensor as an argument."
            )

    def _run_readers(self) -> None:
        if self._weaving:
            raise RuntimeError(
                "a weight or a shared tensor is changed in place after the example has used it, "
                "which a weave would not do again. Change it between batches, or do without weaves."
            )
        if any(self._aliases.family(x.value) == REAL for x in self._builder.in_use()):
            raise NeedsLoop(
                "a weight is changed in place while a pending view of a weight, such as a row of "
                "a table, is in use and would not see the change. Use a clone of the view."
            )
        self._run_waiting_calls()

    def _run_waiting_calls(self) -> None:
        make_deferred_calls(self._builder, joins=False)
        self.require_current_reads()
        self._reader.compute_rest()
        self._weights.start_afresh()
        self._signatures.look_again(has_changed=True)  # so later calls get new signatures
        self._known = self._builder.tape.signatures
        self._count, self._read, self._families = len(self._known), set(), set()


def _read_in_place(signature: Recorded) -> Iterator[object]:
    if signature.outcome.method != AT_ONCE:
        yield from statics(signature.structure)
        yield from signature.kind.guard.tensors


def _storages(items: Iterable[object]) -> list[UntypedStorage]:
    """The memory of those that are real tensors, and have any."""
    with without_function_modes():
        tensors = [x for x in items if isinstance(x, Tensor) and not isinstance(x, Pending)]
        return [
            x.untyped_storage() for x in tensors if x.layout == torch.strided and not is_lazy(x)
        ]

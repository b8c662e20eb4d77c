"""Prepare for a write to real memory, which the calls that were recorded before must not see.

Calls run later than they are made. A tensor that they stack is copied before it changes. For one
that they read where it is, such as a weight, all the calls that wait are run first.
"""

import weakref
from collections.abc import Hashable, Iterable
from typing import cast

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
from treefold._torch.calls import Args, Func, Kwargs, tensors_among
from treefold._torch.facts import facts
from treefold._torch.internals import SET_DATA, without_function_modes


def writes_in_place(func: Func, kwargs: Kwargs | None) -> bool:
    """Tell whether a torch call changes a tensor that it is given, to judge by its names."""
    return facts(func).in_place or bool(kwargs and ("out" in kwargs or kwargs.get("inplace")))


class Changes:
    def __init__(self, recorder: TorchRecorder, writes: Writes) -> None:
        self._builder, self._reader, self._writes = recorder.builder, recorder.reader, writes
        self._signatures, self._weights = recorder.signatures, recorder.weights
        self._aliases, self._weaving = recorder.aliases, recorder.weaving
        self._unversioned: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """Memory that `.data` was taken of, so that its version may miss a write."""
        self.has_written = False
        """Whether any example has written to real memory."""
        self._watch([], 0)

    def _watch(self, signatures: list[Signature], start: int) -> None:
        """Begin again to collect the memory that waiting calls read, from one signature on."""
        self._known, self._count = signatures, start
        self._read, self._families = set[UntypedStorage](), set[Hashable]()

    def note_data(self, x: Tensor) -> None:
        """Note that the example has taken `.data` of a real tensor."""
        self._unversioned.update(_storages([x]))
        self.note_exposed(x)

    def note_exposed(self, x: Tensor) -> None:
        """Note that the example has a way to write to a real tensor that no version counts."""
        if type(x) is Tensor:
            self._reader.isolation.before_exposing(x)

    def before_call(self, func: Func, args: Args, kwargs: Kwargs) -> None:
        """Prepare for a call on real tensors for which `writes_in_place` holds."""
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
        """Prepare for any write to the memory of these real tensors."""
        self.has_written = True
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
        """Prepare for a change of `requires_grad`, which waiting calls read only when they run."""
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
        """Tell whether a call that may be waiting reads this memory where it is."""
        if (signatures := self._builder.tape.signatures) is not self._known:
            self._watch(signatures, 0)
        for signature in signatures[self._count :]:
            if (family := signature.family or signature) not in self._families:
                self._families.add(family)
                if signature.outcome.method != AT_ONCE:
                    guarded = cast(Recorded, signature).kind.guard.tensors
                    self._read.update(_storages([*statics(signature.structure), *guarded]))
        self._count = len(signatures)
        return storage in self._read

    def require_current_reads(self) -> None:
        """Refuse calls that read adopted memory where it is, and so would miss its stand-in."""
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
        if any(self._aliases.owner(x._value) == REAL for x in self._builder.in_use()):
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
        self._watch(signatures := self._builder.tape.signatures, len(signatures))


def _storages(items: Iterable[object]) -> list[UntypedStorage]:
    """Return the memory of those items that are real tensors, and have any."""
    with without_function_modes():
        tensors = [x for x in items if isinstance(x, Tensor) and not isinstance(x, Pending)]
        return [
            x.untyped_storage() for x in tensors if x.layout == torch.strided and not is_lazy(x)
        ]

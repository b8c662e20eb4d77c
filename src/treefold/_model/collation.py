"""Record and plan a batch ahead, such as in a `DataLoader`'s worker.

A `Collator` makes a `Schedule`, which holds a plan and, in case that does not fit, the batch.
"""

import os
import pickle
import uuid
import weakref
import zlib
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from treefold._device.transfers import Parcel
from treefold._ir.outcome import NeedsLoop
from treefold._ir.values import ConstantRows, Setting
from treefold._model.host_copy import HostCopies, HostModel
from treefold._model.results import Assemble
from treefold._ops.context import switched
from treefold._ops.namespace import Namespace
from treefold._ops.traced import covers
from treefold._plan.plan import Plan
from treefold._run.executor import Executor, goes_by_parcel, parcel_for
from treefold._shipping import Shipped
from treefold._torch.host import HOST
from treefold._torch.mode import TRAINING, current_mode
from treefold._weave.names import Binder, NamedSignature
from treefold._weave.reads import Checksums
from treefold._weave.weave import Weave


@cache
def _source_checksum() -> int:
    """Identify this treefold's code, since a pickled plan fits only the code that made it."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return zlib.crc32(b"".join(sources)) if sources else uuid.uuid4().int


class Planned(NamedTuple):
    """All that is left to do for a batch, with names in place of the model's parts."""

    circumstances: Hashable
    """The settings and modes that must be the same when the plan runs."""
    signatures: list[NamedSignature]
    """Only the signatures that the plan uses."""
    constants: list[ConstantRows]
    extras: list[Tensor]
    plan: Plan
    assemble: Assemble

    def run(
        self, namespace: Namespace, setting: Setting, executor: Executor, parcel: Parcel | None
    ) -> object:
        """Return the result, or `NotImplemented` if a step's sizes now need different traces."""
        signatures = list(map(Binder(namespace, setting, current_mode()), self.signatures))
        for step in self.plan.steps if any(x.across_sizes for x in self.plan.step_types) else ():
            signature = signatures[self.plan.step_types[step.step_type].signature]
            if step.sizes is not None and not covers(signature, step.sizes):
                return NotImplemented
        for constants in self.constants:
            executor.load(*constants)
        executor.extras = self.extras
        return self.assemble(executor.execute(self.plan, signatures, last=True, parcel=parcel))

    def parcel(self) -> Parcel:
        constants = [x.rows for x in self.constants if goes_by_parcel(x.rows, x.device)]
        return parcel_for(self.plan, constants, self.extras)


class Preparer(Protocol):
    """What a `Collator` needs of a model."""

    def _namespace(self) -> Namespace: ...
    def _setting(self, namespace: Namespace) -> Setting: ...
    def _prepare(
        self, items: list[object], kwargs: dict[str, object]
    ) -> tuple[list[Weave], Planned | None]: ...


class Schedule:
    """A batch as `model.collate` prepared it. `model(schedule)` runs it, and `len` counts it.

    Examples:
        >>> model = td.autobatch(td.batched(lambda x: 2 * x))
        >>> model(model.collate([3, 4]))
        tensor([6, 8])
    """

    _planned: bytes | None = None
    """A pickled `Planned`. It is only a cache, and other versions of the code plan anew."""
    _parcel: Parcel | None = None
    """For a model on a device, all that the plan copies there."""
    _reads: Sequence[Checksums] = ()
    """What its weaves read of the model. If that has changed, `_originals` run instead."""
    _originals: tuple[list[object], dict[str, object]] | bytes | None = None

    def __init__(
        self, size: int, items: Sequence[object] | bytes, kwargs: dict[str, object]
    ) -> None:
        """`items` are weaves or examples, or a pickle of them, for when the plan does not fit."""
        self._size, self._items, self._kwargs = size, items, kwargs

    def __len__(self) -> int:
        return self._size

    def pin_memory(self) -> Self:
        """Pin what goes to the device, as `DataLoader(pin_memory=True)` does, for a faster copy."""
        if self._parcel:
            self._parcel.pin()
        return self

    def __getstate__(self) -> tuple[object, ...]:
        # The examples go as bytes, which nothing opens unless the weaves are out of date.
        originals = self._originals if isinstance(self._originals, bytes) else None
        if isinstance(self._originals, tuple):
            with suppress(Exception):
                originals = pickle.dumps(self._originals)
        cached = _source_checksum(), self._planned, self._parcel and vars(self._parcel)
        reads = [x.text for x in self._reads]
        return self._size, self._items, self._kwargs, reads, originals, cached

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # b897a72 and 812cf98 pickled the attributes
            kept = state["_size"], state["_items"], state["_kwargs"], state.get("_reads", ())
            state = *kept, state.get("_originals"), [None]
        self._size, self._items, self._kwargs, reads, self._originals, cached = state
        self._reads = list(map(Checksums.restored, reads))
        if cached[0] == _source_checksum():
            _, self._planned, parcel = cached
            if parcel:
                self._parcel = object.__new__(Parcel)
                vars(self._parcel).update(parcel)

    def _fall_back(self) -> None:
        """Drop the plan, and replace the outdated weaves by the examples if it has those."""
        if (originals := self._originals) is not None:
            found = pickle.loads(originals) if isinstance(originals, bytes) else originals
            self._items, self._kwargs = found
        self._planned, self._reads, self._originals = None, (), None

    def _examples(self) -> list[tuple[object, ...]]:
        if isinstance(self._items, bytes):
            self._items = pickle.loads(self._items)
        return [(item,) for item in self._items]

    def _plan(self) -> Planned | None:
        return pickle.loads(self._planned) if self._planned else None

    def __repr__(self) -> str:
        return f"<Schedule of {self._size} examples>"


class Collator:
    """A model's `collate`: from examples or weaves to a `Schedule`. Keywords go to every example.

    It can be sent to any kind of worker. What cannot be recorded ahead, such as a model that reads
    values, is left to `model(schedule)`. So is a batch whose examples read something that has
    changed since. For a model on a device, it gets a copy on the host.
    """

    def __init__(self, model: Preparer) -> None:
        self._model = Shipped[Preparer | HostModel](model)
        _source_checksum()  # now, so that forked workers need not each read the source
        _collators.add(self)

    def __call__(self, items: Iterable[object], **kwargs: object) -> Schedule:
        items = list(items)
        # Any error comes again in the main process, where it keeps its class and its example.
        with suppress(Exception, NeedsLoop), TRAINING.entered():
            if items:
                return self._schedule(items, kwargs)
        return Schedule(len(items), items, kwargs)

    def _schedule(self, items: list[object], kwargs: dict[str, object]) -> Schedule:
        is_host_copy = isinstance(cargo := self._model.cargo, HostModel)
        with switched(is_host_copy=is_host_copy):
            model: Preparer = cargo.model if isinstance(cargo, HostModel) else cargo
            is_away = _home(model) != HOST
            if is_away and (is_host_copy or get_worker_info()):
                raise RuntimeError("a worker must not touch the device")
            weaves, planned = model._prepare(items, kwargs)
        schedule = Schedule(len(items), pickle.dumps(weaves) if get_worker_info() else weaves, {})
        schedule._reads = list({id(x._reads): x._reads for x in weaves}.values())
        if not any(isinstance(item, Weave) for item in items):
            schedule._originals = items, kwargs
        with suppress(pickle.PicklingError):
            schedule._planned = cloudpickle.dumps(planned) if planned else None
            schedule._parcel = planned.parcel() if planned and (is_away or is_host_copy) else None
        return schedule

    def __getstate__(self) -> dict[str, object]:
        return {"_model": self._for_worker()}

    def _for_worker(self) -> Shipped[Preparer | HostModel]:
        model = self._model.cargo
        if isinstance(model, HostModel) or _home(model) == HOST:
            return self._model
        copies = vars(self).setdefault("_copies", HostCopies())
        return Shipped(HostModel(model, model._setting(model._namespace()), copies))


def _home(model: Preparer) -> torch.device:
    return model._setting(model._namespace()).device


# A forked worker cannot even read the weights on a device, so a host copy is made just before.
_collators: weakref.WeakSet[Collator] = weakref.WeakSet()
_forking: list[tuple[Collator, Shipped[Preparer | HostModel]]] = []


def _before_fork() -> None:
    _forking[:] = [(x, x._for_worker()) for x in list(_collators)]


def _in_child() -> None:
    for collator, model in _forking:
        vars(collator).update(_original=collator._model, _model=model)  # freeing it would touch too
    _forking.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_forking.clear, after_in_child=_in_child
    )

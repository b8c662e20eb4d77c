"""Record and plan a batch ahead, such as in a `DataLoader`'s worker.

A `Collator` makes a `Schedule`, which holds a plan and, in case that does not fit, the batch.
"""

import os
import pickle
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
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
from treefold._plan.plan import Plan
from treefold._run.executor import Executor, goes_by_parcel, parcel_for
from treefold._shipping import Shipped
from treefold._torch.host import HOST
from treefold._torch.mode import TRAINING, current_mode
from treefold._weave.names import Binder, NamedSignature
from treefold._weave.reads import Checksums
from treefold._weave.weave import Weave

_PLAN_VERSION = 2
"""Raise it with any change to `Planned`. A schedule that was pickled before is planned anew."""


class Planned(NamedTuple):
    """All that is left to do for a batch, with names in place of the model's parts."""

    circumstances: Any
    """What must be the same when it runs."""
    signatures: list[NamedSignature]
    """Only those that the plan names."""
    constants: list[ConstantRows]
    extras: list[Tensor]
    plan: Plan
    assemble: Assemble

    def run(
        self, namespace: Namespace, setting: Setting, executor: Executor, parcel: Parcel | None
    ) -> Any:
        """The result, or `NotImplemented` if the traces here part its calls in another way."""
        signatures = list(map(Binder(namespace, setting, current_mode()), self.signatures))
        for step in self.plan.steps if any(x.across_sizes for x in self.plan.kinds) else ():
            signature = signatures[self.plan.kinds[step.kind].signature]
            if step.sizes is not None and not signature.covers(step.sizes):
                return NotImplemented
        for constants in self.constants:
            executor.load(*constants)
        executor.extras = self.extras
        return self.assemble(executor.execute(self.plan, signatures, last=True, parcel=parcel))

    def parcel(self) -> Parcel:
        constants: Any = [x.rows for x in self.constants if goes_by_parcel(x.rows, x.device)]
        return parcel_for(self.plan, constants, self.extras)


class Preparer(Protocol):
    def _namespace(self) -> Namespace: ...
    def _setting(self, namespace: Namespace) -> Setting: ...
    def _prepare(self, items: list[Any], kwargs: dict[str, Any]) -> tuple[list[Weave], Any]:
        """Weaves of the items, and their `Planned` batch or None."""


class Schedule:
    """A batch as `model.collate` prepared it. `model(schedule)` runs it, and `len` counts it.

    Examples:
        >>> model = td.autobatch(td.batched(lambda x: 2 * x))
        >>> model(model.collate([3, 4]))
        tensor([6, 8])
    """

    _parcel: Parcel | None = None
    """For a model on a device, all that is to be copied there."""
    _version = 0
    _reads: Sequence[Checksums] = ()
    """What its weaves read of the model. If that has changed, `_originals` run instead."""
    _originals: tuple[list[Any], dict[str, Any]] | bytes | None = None

    def __init__(self, size: int, items: Any, kwargs: dict[str, Any], planned: Any = None) -> None:
        """`items` are weaves or examples, for when the plan does not fit. Both may be pickles."""
        self._size, self._items, self._kwargs, self._planned = size, items, kwargs, planned
        self._version = _PLAN_VERSION

    def __len__(self) -> int:
        return self._size

    def pin_memory(self) -> Self:
        """For `DataLoader(pin_memory=True)`. The copy to the device then leaves the host free."""
        if self._parcel:
            self._parcel.pin()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Its examples go as bytes, which nothing opens unless the weaves are out of date."""
        state = dict(vars(self))
        if isinstance(self._originals, tuple):
            try:
                state["_originals"] = pickle.dumps(self._originals)
            except Exception:
                state["_originals"] = None
        return state

    def _fall_back(self) -> None:
        """Its weaves are out of date, so it is the examples from now on, if it has them."""
        if (originals := self._originals) is not None:
            found = pickle.loads(originals) if isinstance(originals, bytes) else originals
            self._items, self._kwargs = found
        self._planned, self._reads, self._originals = None, (), None

    def _examples(self) -> list[tuple[Any, ...]]:
        if isinstance(self._items, bytes):
            self._items = pickle.loads(self._items)
        return [(item,) for item in self._items]

    def _plan(self) -> Planned | None:
        is_current = self._planned and self._version == _PLAN_VERSION
        planned: Planned | None = pickle.loads(self._planned) if is_current else None
        return planned

    def __repr__(self) -> str:
        return f"<Schedule of {self._size} examples>"


class Collator:
    """A model's `collate`: from examples or weaves to a `Schedule`. Keywords go to every example.

    It can be sent to any kind of worker. What cannot be recorded ahead, such as a model that reads
    values, is left to `model(schedule)`. So is a batch whose examples read something that has
    changed since. For a model on a device, it gets a copy on the host.
    """

    def __init__(self, model: Preparer) -> None:
        self._model = Shipped(model)
        _collators.add(self)

    def __call__(self, items: Iterable[Any], **kwargs: Any) -> Schedule:
        items = list(items)
        # Any error comes again in the main process, where it keeps its class and its example.
        with suppress(Exception, NeedsLoop), TRAINING.entered():
            if items:
                return self._schedule(items, kwargs)
        return Schedule(len(items), items, kwargs)

    def _schedule(self, items: list[Any], kwargs: dict[str, Any]) -> Schedule:
        is_host_copy = isinstance(model := self._model.cargo, HostModel)
        with switched(is_host_copy=is_host_copy):
            model = model.model if isinstance(model, HostModel) else model
            is_away = _home(model) != HOST
            if is_away and (is_host_copy or get_worker_info()):
                raise RuntimeError("a worker must not touch the device")
            weaves, planned = model._prepare(items, kwargs)
        schedule = Schedule(len(items), pickle.dumps(weaves) if get_worker_info() else weaves, {})
        schedule._reads = list({id(x._reads): x._reads for x in weaves}.values())
        if not any(isinstance(item, Weave) for item in items):
            schedule._originals = items, kwargs
        with suppress(pickle.PicklingError):
            schedule._planned = planned and cloudpickle.dumps(planned)
            schedule._parcel = planned.parcel() if planned and (is_away or is_host_copy) else None
        return schedule

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._for_worker()}

    def _for_worker(self) -> Shipped[Any]:
        model = self._model.cargo
        if isinstance(model, HostModel) or _home(model) == HOST:
            return self._model
        copies = vars(self).setdefault("_copies", HostCopies())
        return Shipped(HostModel(model, model._setting(model._namespace()), copies))


def _home(model: Preparer) -> torch.device:
    return model._setting(model._namespace()).device


# A forked worker cannot even read the weights on a device, so its stand-in is made just before.
_collators: weakref.WeakSet[Collator] = weakref.WeakSet()
_forking: list[tuple[Collator, Shipped[Any]]] = []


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

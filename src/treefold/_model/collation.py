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
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle
from torch import Tensor
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from treefold._device.transfers import HOST, Parcel
from treefold._ir.outcome import NeedsLoop, StaleOperation
from treefold._ir.values import ConstantRows, Setting
from treefold._model.base import ModelBase, is_on_host
from treefold._model.examples import Each
from treefold._model.host_copy import HostModel
from treefold._model.results import Assemble, Results
from treefold._model.woven import as_weaves
from treefold._ops.context import context, switched
from treefold._ops.namespace import Namespace
from treefold._ops.traced import covers
from treefold._plan.layout import Layout
from treefold._plan.plan import Plan
from treefold._plan.planner import make_plan
from treefold._run.executor import Executor, as_list, goes_by_parcel, parcel_for, type_of_column
from treefold._shipping import Shipped
from treefold._torch.calls import Kwargs
from treefold._torch.mode import TRAINING, current_mode
from treefold._weave.names import Binder, NamedSignature
from treefold._weave.reads import Checksums, first_change
from treefold._weave.weave import Weave, merge_weaves, why_out_of_date
from treefold._weave.weaving import weave_batch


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

    def __init__(self, size: int, items: Sequence[object] | bytes, kwargs: Kwargs) -> None:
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

    def _run(self, model: ModelBase) -> object:
        """Run the plan, or return `NotImplemented` if there is none that still fits the model."""
        namespace = model._namespace()
        if any(first_change(reads, namespace) is not None for reads in self._reads):
            self._fall_back()
        planned: Planned | None = pickle.loads(self._planned) if self._planned else None
        _, setting, executor, *_ = model._job((), self._size)
        if planned and planned.circumstances == _circumstances(model, setting):
            try:
                with switched(scratch={}):
                    return planned.run(namespace, setting, executor, self._parcel)
            except StaleOperation:
                self._fall_back()
        return NotImplemented

    def _fall_back(self) -> None:
        """Drop the plan, and replace the outdated weaves by the examples if it has those."""
        if (originals := self._originals) is not None:
            found = pickle.loads(originals) if isinstance(originals, bytes) else originals
            self._items, self._kwargs = found
        self._planned, self._reads, self._originals = None, (), None

    def _opened(self) -> Sequence[object]:
        if isinstance(self._items, bytes):
            self._items = pickle.loads(self._items)
        return self._items

    def __repr__(self) -> str:
        return f"<Schedule of {self._size} examples>"


class Collator:
    """A model's `collate`: from examples or weaves to a `Schedule`. Keywords go to every example.

    It can be sent to any worker. What cannot be recorded ahead, such as a model that reads
    values, is left to `model(schedule)`. So is a batch whose examples read something that has
    changed since. For a model on a device, it gets a copy on the host.
    """

    def __init__(self, model: ModelBase) -> None:
        self._model = Shipped[ModelBase | HostModel](model)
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
            model: ModelBase = cargo.model if isinstance(cargo, HostModel) else cargo
            setting = model._setting(namespace := model._namespace())
            is_away = setting.device != HOST
            if is_away and (is_host_copy or get_worker_info()):
                raise RuntimeError("a worker must not touch the device")
            weaves = _weaves(model, items, kwargs, namespace, setting)
            planned = _plan(model, weaves, namespace, setting)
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

    def _for_worker(self) -> Shipped[ModelBase | HostModel]:
        model = self._model.cargo
        setting = None if isinstance(model, HostModel) else model._setting(model._namespace())
        if not setting or setting.device == HOST:
            return self._model
        copies = vars(self).setdefault("_copies", WeakIdKeyDictionary())
        return Shipped(HostModel(model, setting, copies))


def _weaves(
    model: ModelBase, items: list[object], kwargs: Kwargs, namespace: Namespace, setting: Setting
) -> list[Weave]:
    """Return a weave for each item if some are weaves already, and else one weave of them all."""
    if any(type(x) is Each for x in kwargs.values()):
        raise NotImplementedError("only keywords that all examples share are prepared ahead")
    if not any(isinstance(item, Weave) for item in items):
        with model._weaver(len(items)) as recorder:
            return [weave_batch(recorder, partial(model._function, **kwargs), items)]
    weaves = as_weaves(model, [(item,) for item in items], kwargs, setting)
    if why_out_of_date(dict(enumerate(weaves)), namespace):
        raise RuntimeError("the model has changed since these weaves were made")
    return weaves


def _plan(
    model: ModelBase, weaves: list[Weave], namespace: Namespace, setting: Setting
) -> Planned | None:
    """Plan the weaves' calls, unless they hold weights, flags or constants on a device."""
    if any(weave._weights or weave._flags for weave in weaves):
        return None
    # A worker cannot know what the model will have compiled by then, so it plans for that.
    is_fused = bool(model._fuser) and is_on_host(setting) and not context.is_host_copy
    merged, layout = merge_weaves(weaves, namespace, setting), Layout(is_fused)
    if not all(x.is_cpu for _, rows, _ in merged.constants for x in as_list(rows)):
        return None
    results = Results(setting, dict(model._forms), (), merged.maker, merged.first_values)
    assemble = model._collect(results, merged.results)
    for values, rows, device in merged.constants:
        layout.add_constants(type_of_column(rows, device), values)
    plan = make_plan(layout, merged.signatures, merged.calls, results.outputs, model._max_rows)
    used = list(dict.fromkeys(step_type.signature for step_type in plan.step_types))
    types = [x._replace(signature=used.index(x.signature)) for x in plan.step_types]
    plan, names = plan._replace(step_types=types), [merged.names[number] for number in used]
    circumstances = _circumstances(model, setting)
    return Planned(circumstances, names, merged.constants, results.extras, plan, assemble)


def _circumstances(model: ModelBase, setting: Setting) -> Hashable:
    """Return all that must be the same when a plan is made and when it runs."""
    return setting[1:], current_mode().autocast, model._fuse, model._max_rows, model._stack


# A forked worker cannot even read the weights on a device, so a host copy is made just before.
_collators: weakref.WeakSet[Collator] = weakref.WeakSet()
_forking: list[tuple[Collator, Shipped[ModelBase | HostModel]]] = []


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

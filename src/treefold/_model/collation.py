"""Record and plan a batch ahead, such as in a `DataLoader`'s worker.

A `Collator` makes a `Schedule`, which holds a plan and, in case that does not fit, the batch.
"""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, Self

import cloudpickle
from torch.utils.data import get_worker_info

from treefold._ir.arrays import Ints
from treefold._ir.values import Setting
from treefold._model.results import Assemble
from treefold._ops.namespace import Namespace
from treefold._plan.plan import Plan
from treefold._run.executor import Executor
from treefold._shipping import Shipped
from treefold._torch.mode import TRAINING, current_mode
from treefold._weave.names import Binder, NamedSignature
from treefold._weave.weave import Weave


class Planned(NamedTuple):
    """All that is left to do for a batch, with names in place of the model's parts."""

    circumstances: Any
    """What must be the same when it runs."""
    signatures: list[NamedSignature]
    """Only those that the plan names."""
    constants: list[tuple[Ints, Any]]
    plan: Plan
    assemble: Assemble

    def run(self, namespace: Namespace, setting: Setting, executor: Executor) -> Any:
        """The result, or `NotImplemented` if the traces here part its calls in another way."""
        signatures = list(map(Binder(namespace, setting, current_mode()), self.signatures))
        for step in self.plan.steps:
            signature = signatures[self.plan.kinds[step.kind].signature]
            if step.sizes is not None and not signature.covers(step.sizes):
                return NotImplemented
        for constants in self.constants:
            executor.load(*constants)
        return self.assemble(executor.execute(self.plan, signatures, last=True))


class Preparer(Protocol):
    def _prepare(self, items: list[Any], kwargs: dict[str, Any]) -> tuple[list[Weave], Any]:
        """Weaves of the items, and their `Planned` batch or None."""


class Schedule:
    """A batch as `model.collate` prepared it. `model(schedule)` runs it, and `len` counts it."""

    def __init__(self, size: int, items: Any, kwargs: dict[str, Any], planned: Any = None) -> None:
        """`items` are weaves or examples, for when the plan does not fit. Both may be pickles."""
        self._size, self._items, self._kwargs, self._planned = size, items, kwargs, planned

    def __len__(self) -> int:
        return self._size

    def pin_memory(self) -> Self:
        """For `DataLoader(pin_memory=True)`. Plans are for the CPU, so there is nothing to pin."""
        return self

    def _examples(self) -> list[tuple[Any, ...]]:
        if isinstance(self._items, bytes):
            self._items = pickle.loads(self._items)
        return [(item,) for item in self._items]

    def _plan(self) -> Planned | None:
        planned: Planned | None = self._planned and pickle.loads(self._planned)
        return planned

    def __repr__(self) -> str:
        return f"<Schedule of {self._size} examples>"


class Collator:
    """A model's `collate`: from examples or weaves to a `Schedule`. Keywords go to every example.

    It can be sent to any kind of worker. What cannot be recorded ahead, such as a model that reads
    values, is left to `model(schedule)`. A worker does not see later changes to attributes.
    """

    def __init__(self, model: Preparer) -> None:
        self._model = Shipped(model)

    def __call__(self, items: Iterable[Any], **kwargs: Any) -> Schedule:
        items = list(items)
        # Any error comes again in the main process, where it keeps its class and its example.
        with suppress(Exception), TRAINING.entered():
            if items:
                weaves, planned = self._model.cargo._prepare(items, kwargs)
                kept = pickle.dumps(weaves) if get_worker_info() else weaves
                with suppress(pickle.PicklingError):
                    return Schedule(len(items), kept, {}, planned and cloudpickle.dumps(planned))
                return Schedule(len(items), kept, {})
        return Schedule(len(items), items, kwargs)

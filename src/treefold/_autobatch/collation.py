"""Record and schedule a batch ahead, such as in a `DataLoader`'s worker."""

import pickle
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cloudpickle
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from treefold._autobatch import weaving
from treefold._autobatch.constants import Setting
from treefold._autobatch.directory import Directory
from treefold._autobatch.results import Assemble, Results
from treefold._autobatch.weave import Portable, Weave, load, results_of
from treefold._engine.arrays import Ints
from treefold._engine.executor import Executor
from treefold._engine.layout import Layout
from treefold._engine.mode import TRAINING, current_mode
from treefold._engine.schedule import Plan, schedule
from treefold._engine.tape import EXAMPLE
from treefold._shipping import Shipped

if TYPE_CHECKING:
    from treefold._autobatch.model import Autobatch


class Planned(NamedTuple):
    """All that is left to do for a batch, with names in place of the model's parts."""

    circumstances: Any
    """What must be the same when it runs."""
    layout: Layout
    constants: dict[int, Tensor]
    plan: Plan
    examples: Ints
    assemble: Assemble


def circumstances(model: "Autobatch", setting: Setting, fused: bool) -> Any:
    return setting, current_mode().autocast, fused, model._max_rows, model._stack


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
        """A fresh copy, since running uses it up."""
        planned: Planned | None = self._planned and pickle.loads(self._planned)
        return planned

    def __repr__(self) -> str:
        return f"<Schedule of {self._size} examples>"


def run_planned(planned: Planned, directory: Directory, executor: Executor) -> Any:
    mode, portables = current_mode(), [step.signature for step in planned.plan.steps]
    bound = {x: x.bind(directory, mode) for x in set(portables) if isinstance(x, Portable)}
    steps = [step._replace(signature=bound[step.signature]) for step in planned.plan.steps]  # type: ignore[index]
    executor.resume(planned.layout, planned.constants)
    plan = planned.plan._replace(steps=steps)
    return planned.assemble(executor.execute(plan, planned.examples, last=True))


class Collator:
    """A model's `collate`: from examples or weaves to a `Schedule`. Keywords go to every example.

    It can be sent to any kind of worker. What cannot be recorded ahead, such as a model that reads
    values, is left to `model(schedule)`. A worker does not see later changes to attributes.
    """

    def __init__(self, model: "Autobatch") -> None:
        self._model = Shipped(model)

    def __call__(self, items: Iterable[Any], **kwargs: Any) -> Schedule:
        model, items = self._model.cargo, list(items)
        directory = Directory(model._function)
        setting = model._setting(directory)
        if not items or setting.device.type != "cpu":
            return Schedule(len(items), items, kwargs)
        # Any error comes again in the main process, where it keeps its class and its example.
        with suppress(Exception), TRAINING.entered():
            weaves = _weaves(model, items, kwargs, setting)
            kept = pickle.dumps(weaves) if get_worker_info() else weaves
            with suppress(pickle.PicklingError):
                return Schedule(len(items), kept, {}, _planned(model, weaves, directory, setting))
            return Schedule(len(items), kept, {})
        return Schedule(len(items), items, kwargs)


def _weaves(model: "Autobatch", items: list[Any], kwargs: Any, setting: Setting) -> list[Weave]:
    if any(isinstance(item, Weave) for item in items):
        return model._weaves([(item,) for item in items], kwargs, setting)
    function = partial(model._function, **kwargs)
    with model._weaver(len(items)) as recorder:
        return [weaving.weave_together(recorder, lambda i: function(items[i]), len(items))]


def _planned(
    model: "Autobatch", weaves: list[Weave], directory: Directory, setting: Setting
) -> bytes | None:
    if any(weave._weights or weave._flags for weave in weaves):  # these are looked up at each run
        return None
    executor = Executor(None, torch.device("cpu"), fuser=model._fuser)
    signatures, calls, first_values = load(weaves, directory, setting, executor)
    results = Results(setting, dict(model._forms), first_values)
    assemble = model._collect(results, results_of(weaves))
    plan = schedule(executor.layout, signatures, calls, results.outputs, model._max_rows)
    portables = dict.fromkeys(x for weave in weaves for x in weave._signatures)
    named: dict[Any, Any] = dict(zip(signatures, portables, strict=True))
    plan = plan._replace(steps=[x._replace(signature=named[x.signature]) for x in plan.steps])
    fit = circumstances(model, setting, bool(model._fuser))
    examples = calls.table[plan.order, EXAMPLE]
    packed: bytes = cloudpickle.dumps(Planned(fit, *executor.suspend(), plan, examples, assemble))
    return packed

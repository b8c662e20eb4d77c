"""Examples that are recorded ahead, to be fed to a session."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import Pool
from typing import Any

import numpy as np
import torch

from treefold._blocks.batch import BlockModel
from treefold._eager.recorder import apart
from treefold._shipping import Shipped
from treefold._weave.weave import Weave
from treefold._weave.weaving import weave_together

Labels = dict[str, list[Any]]


@dataclass(eq=False, repr=False)
class LoomInput:
    """Some examples: recorded, or as they are if the model branches on computed values."""

    content: Weave | list[Any]
    model: str
    """What the model that it was made for looks like."""


class InputMaker:
    """Makes one model's loom inputs."""

    def __init__(self, model: BlockModel) -> None:
        self._model = model
        program = model.module
        types = [(x.arguments, x.results) for x in program._operations.values()]
        self._likeness = repr((program.root.output_type, program.metrics, types))

    def record(
        self, examples: list[Any], start: int, total: int | None
    ) -> tuple[LoomInput, Labels]:
        """`start` and `total` place the examples among all, for errors."""
        program = self._model.module
        labels: Labels = {name: [] for name in program.metrics}
        if program.branches:
            return LoomInput(examples, self._likeness), labels

        def record(index: int) -> Any:
            output, metrics, own = program.record(examples[index - start])
            for name, found in own.items():
                labels[name] += found
            return output, metrics, {}

        with apart(), self._model._weaver(total) as recorder:
            weave = weave_together(recorder, record, range(start, start + len(examples)))
        return LoomInput(weave, self._likeness), labels

    def unpack(self, fed: Any) -> list[Any]:
        """The weaves or examples in whatever was fed."""
        if isinstance(fed, Weave):
            return [fed]
        if isinstance(fed, LoomInput):
            if fed.model != self._likeness:
                raise ValueError("this loom input was made by the compiler of another model")
            return fed.content if isinstance(fed.content, list) else [fed.content]
        if hasattr(fed, "__array__") and not isinstance(fed, np.generic):
            fed = np.asarray(fed, object).flat
        elif not isinstance(fed, list | tuple | Iterator):
            raise TypeError(f"expected loom inputs, as build_feed_dict makes them, not {fed!r:.60}")
        return [x for item in fed for x in self.unpack(item)]


_in_worker: list[InputMaker] = []


def _start_worker(model: Shipped[BlockModel]) -> None:
    torch.set_num_threads(1)
    _in_worker.append(InputMaker(model.cargo))


def record_in_worker(task: tuple[list[Any], int, int | None]) -> tuple[LoomInput, Labels]:
    return _in_worker[0].record(*task)


@contextmanager
def worker_pool(model: BlockModel, processes: int | None) -> Iterator[Pool]:
    """Work that was begun is finished on leaving, so that its iterators stay whole."""
    with Pool(processes, _start_worker, [Shipped(model)]) as pool:
        yield pool
        pool.close()
        pool.join()

"""Summaries for TensorBoard. Running or writing them needs the extra `scripts`."""

import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import torch

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import operand
from treefold.graph._core.dims import with_rank
from treefold.graph._core.dtypes import OPAQUE
from treefold.graph._core.graph import GraphKeys, add_to_collection, get_collection
from treefold.graph._core.tensor import Tensor
from treefold.graph._left_out import explain_missing, from_extra

__all__ = ["FileWriter", "histogram", "image", "merge", "merge_all", "scalar"]


def _serialized(kind: str, tag: str, value: torch.Tensor, *options: Any) -> bytes:
    from_extra("tensorboard")
    maker = getattr(from_extra("torch.utils.tensorboard.summary"), kind)
    return bytes(maker(tag, value.detach(), *options).SerializeToString())


def _summary(compute: Callable[..., bytes], name: str, x: Tensor, collections: Any) -> Tensor:
    tag = x.graph._unique(re.sub(r"[^\w.\-/]", "_", name).strip("/"))
    made = make("Summary", compute, [tag, x], OPAQUE, (), f"{tag}/", differentiable=False)
    for key in [GraphKeys.SUMMARIES] if collections is None else collections:
        add_to_collection(key, made)
    return made


@builds
def scalar(name: str, tensor: Any, collections: Iterable[str] | None = None) -> Tensor:
    """A tensor whose value is bytes for a `FileWriter`. Its tag is `name` in the name scope."""
    x = operand(tensor)
    with_rank(x._dims, 0)
    return _summary(lambda tag, x: _serialized("scalar", tag, x), name, x, collections)


@builds
def histogram(name: str, values: Any, collections: Iterable[str] | None = None) -> Tensor:
    return _summary(
        lambda tag, x: _serialized("histogram", tag, x, 30), name, operand(values), collections
    )


@builds
def image(
    name: str, tensor: Any, max_outputs: int = 3, collections: Iterable[str] | None = None
) -> Tensor:
    """The first pictures of `[batch, height, width, channels]`. Floats fill the range."""

    def compute(tag: str, x: torch.Tensor) -> bytes:
        if x.is_floating_point():
            x = (x - x.min()) / (x.max() - x.min()).clamp(min=1e-30)
        pictures = enumerate(x[:max_outputs])
        return b"".join(_serialized("image", f"{tag}/{i}", y, 1, "HWC") for i, y in pictures)

    return _summary(compute, name, operand(tensor), collections)


@builds
def merge(
    inputs: Iterable[Tensor], collections: Iterable[str] | None = None, name: str | None = None
) -> Tensor:
    """One summary with all the values of several."""
    parts = [operand(x, [OPAQUE]) for x in inputs]
    # Protocol buffers merge by being joined.
    made = make(
        "MergeSummary", lambda *x: b"".join(x), parts, OPAQUE, (), name, differentiable=False
    )
    for key in collections or ():
        add_to_collection(key, made)
    return made


def merge_all(
    key: str = GraphKeys.SUMMARIES, scope: str | None = None, name: str | None = None
) -> Tensor | None:
    """All the graph's summaries as one, or None if it has none."""
    return merge(found, name=name) if (found := get_collection(key, scope)) else None


class FileWriter:
    """Writes each summary at once, to a new events file in `logdir`. The graph is not drawn."""

    def __init__(
        self,
        logdir: str | os.PathLike[str],
        graph: Any = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        graph_def: Any = None,
        filename_suffix: str | None = None,
    ) -> None:
        self._logdir = os.fspath(logdir)
        name = f"events.out.tfevents.{int(time.time())}.{uuid4().hex[:8]}{filename_suffix or ''}"
        self._path = Path(logdir, name)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._write(file_version="brain.Event:2")

    def add_summary(self, summary: Any, global_step: Any = None) -> None:
        """`summary` is a fetched one, or a `tf.Summary`."""
        if isinstance(summary, Tensor):
            raise TypeError(f"add_summary takes what Session.run gives for {summary!r}")
        if isinstance(summary, bytes):
            summary = from_extra("tensorboard.compat.proto.summary_pb2").Summary.FromString(summary)
        self._write(summary=summary, step=int(global_step or 0))

    def add_graph(self, graph: Any, global_step: Any = None) -> None:
        """Does nothing."""

    def get_logdir(self) -> str:
        return self._logdir

    def flush(self) -> None:
        """Does nothing, as nothing is held back."""

    close = flush

    def __enter__(self) -> "FileWriter":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def _write(self, **fields: Any) -> None:
        event = from_extra("tensorboard.compat.proto.event_pb2").Event(
            wall_time=time.time(), **fields
        )
        with self._path.open("ab") as file:
            writer = from_extra("tensorboard.summary.writer.record_writer").RecordWriter(file)
            writer.write(event.SerializeToString())


if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

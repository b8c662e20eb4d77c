"""Summaries for TensorBoard. Running or writing them needs the extra `scripts`."""

import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from treefold.graph._core.build import builds, make
from treefold.graph._core.convert import operand
from treefold.graph._core.dims import with_rank
from treefold.graph._core.dtypes import OPAQUE
from treefold.graph._core.graph import GraphKeys, add_to_collection, get_collection
from treefold.graph._core.tensor import Tensor
from treefold.graph._left_out import from_extra
from treefold.graph.python_io import framed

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
    """A summary of one number.

    Args:
        name: Its tag in the name scope.
        tensor: A scalar.
        collections: Those that it joins in place of `GraphKeys.SUMMARIES`.

    Returns:
        A tensor whose value is bytes for a `FileWriter`.

    Examples:
        >>> (value,) = tf.Summary.FromString(tf.summary.scalar("loss", 0.5).eval()).value
        >>> value.tag, value.simple_value
        ('loss', 0.5)
    """
    x = operand(tensor)
    with_rank(x._dims, 0)
    return _summary(lambda tag, x: _serialized("scalar", tag, x), name, x, collections)


@builds
def histogram(name: str, values: Any, collections: Iterable[str] | None = None) -> Tensor:
    """A summary of how a tensor's values are spread.

    Args:
        name: Its tag in the name scope.
        values: A tensor of any shape.
        collections: Those that it joins in place of `GraphKeys.SUMMARIES`.

    Returns:
        A tensor whose value is bytes for a `FileWriter`.

    Examples:
        >>> (value,) = tf.Summary.FromString(tf.summary.histogram("w", [1.0, 4.0]).eval()).value
        >>> value.histo.min, value.histo.max
        (1.0, 4.0)
    """
    return _summary(
        lambda tag, x: _serialized("histogram", tag, x, 30), name, operand(values), collections
    )


@builds
def image(
    name: str, tensor: Any, max_outputs: int = 3, collections: Iterable[str] | None = None
) -> Tensor:
    """A summary of the first pictures of a batch.

    Args:
        name: Their tag in the name scope, before `/0`, `/1`, ...
        tensor: `[batch, height, width, channels]`. Floats are scaled to fill the range.
        max_outputs: The most pictures to keep.
        collections: Those that it joins in place of `GraphKeys.SUMMARIES`.

    Returns:
        A tensor whose value is bytes for a `FileWriter`.

    Examples:
        >>> summary = tf.summary.image("digit", tf.zeros([5, 8, 8, 1]), max_outputs=2)
        >>> [x.tag for x in tf.Summary.FromString(summary.eval()).value]
        ['digit/0', 'digit/1']
    """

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
    """One summary with all the values of several.

    Args:
        inputs: The summaries.
        collections: Those that it joins. By default none.

    Returns:
        A tensor whose value is bytes for a `FileWriter`.

    Examples:
        >>> both = tf.summary.merge([tf.summary.scalar("a", 1.0), tf.summary.scalar("b", 2.0)])
        >>> [x.tag for x in tf.Summary.FromString(both.eval()).value]
        ['a', 'b']
    """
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
    """All the graph's summaries as one.

    Args:
        key: The collection that holds them.
        scope: A regular expression that their names must start with.

    Returns:
        The merged summary, or None if there are none.

    Examples:
        >>> a, b = tf.summary.scalar("a", 1.0), tf.summary.scalar("b", 2.0)
        >>> [x.tag for x in tf.Summary.FromString(tf.summary.merge_all().eval()).value]
        ['a', 'b']
    """
    return merge(found, name=name) if (found := get_collection(key, scope)) else None


class FileWriter:
    """Writes each summary at once, to a new events file in `logdir`. The graph is not drawn.

    Args:
        logdir: The folder, which is created if it is missing.
        graph: Ignored.
        max_queue: Ignored.
        flush_secs: Ignored.
        graph_def: Ignored.
        filename_suffix: Ends the file's name.

    Examples:
        >>> with tf.summary.FileWriter("logs") as writer:
        ...     writer.add_summary(tf.summary.scalar("loss", 0.5).eval(), global_step=1)
        >>> len(tf.gfile.Glob("logs/events.out.tfevents.*"))
        1
    """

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
        """Append a summary to the file.

        Args:
            summary: A fetched one, or a `tf.Summary`.
            global_step: The step that it belongs to. By default 0.

        Raises:
            TypeError: If `summary` is a tensor that was not fetched.
        """
        if isinstance(summary, Tensor):
            raise TypeError(f"add_summary takes what Session.run gives for {summary!r}")
        if isinstance(summary, bytes):
            summary = from_extra("tensorboard.compat.proto.summary_pb2").Summary.FromString(summary)
        self._write(summary=summary, step=int(global_step or 0))

    def add_graph(self, graph: Any, global_step: Any = None) -> None:
        """Does nothing."""

    def get_logdir(self) -> str:
        """The folder that it writes in."""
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
            file.write(framed(event.SerializeToString()))

"""What `Session.run` raises when an operation fails."""

from typing import Any

__all__ = [
    "AlreadyExistsError",
    "DataLossError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "UnimplementedError",
]


class OpError(Exception):
    """A failure during a run. `op` is the operation that failed, if one did.

    Examples:
        >>> try:
        ...     tf.placeholder(tf.int32).eval()
        ... except tf.errors.OpError as error:
        ...     print(type(error).__name__)
        InvalidArgumentError
    """

    op: Any = None

    @property
    def message(self) -> str:
        """The error's text."""
        return str(self)


class InvalidArgumentError(OpError):
    """A value that an operation cannot take, or a placeholder that was not fed.

    Examples:
        >>> tf.gather([1, 2], 5).eval()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        treefold.graph.errors.InvalidArgumentError: ...
    """


class FailedPreconditionError(OpError):
    """A variable was used before it was initialised.

    Examples:
        >>> tf.Variable(1).eval()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        treefold.graph.errors.FailedPreconditionError: ...
    """


class DataLossError(OpError, ValueError):
    """A file is damaged.

    Examples:
        >>> _ = tf.gfile.Open("records", "w").write("too short")
        >>> next(tf.python_io.tf_record_iterator("records"))
        Traceback (most recent call last):
        treefold.graph.errors.DataLossError: records is damaged in the record at byte 0
    """


class NotFoundError(OpError):
    """A file is missing, or a checkpoint lacks a variable.

    Examples:
        >>> tf.gfile.Open("missing.txt")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        treefold.graph.errors.NotFoundError: ...
    """


class UnimplementedError(OpError):
    """The result's shape cannot be known, as in stacking an empty `TensorArray` of no shape.

    Examples:
        >>> tf.TensorArray(tf.float32, size=0).stack().eval()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        treefold.graph.errors.UnimplementedError: ...
    """


class AlreadyExistsError(OpError):
    """A file is in the way.

    Examples:
        >>> tf.gfile.Open("a.txt", "w").close()
        >>> tf.gfile.Copy("a.txt", "a.txt")
        Traceback (most recent call last):
        treefold.graph.errors.AlreadyExistsError: a.txt exists already
    """


class OutOfRangeError(OpError):
    """What a script raises, or catches, at the end of its input. No operation raises it.

    Examples:
        >>> tf.errors.OutOfRangeError("no more batches").message
        'no more batches'
    """

"""What `Session.run` raises when an operation fails."""

from typing import TYPE_CHECKING, Any

from treefold.graph._left_out import explain_missing

__all__ = [
    "AlreadyExistsError",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "UnimplementedError",
]


class OpError(Exception):
    """A failure during a run. `op` is the operation that failed, if one did."""

    op: Any = None

    @property
    def message(self) -> str:
        return str(self)


class InvalidArgumentError(OpError):
    """A value that an operation cannot take, or a placeholder that was not fed."""


class FailedPreconditionError(OpError):
    """A variable was used before it was initialised."""


class NotFoundError(OpError):
    """A file is missing, or a checkpoint lacks a variable."""


class UnimplementedError(OpError):
    """The result's shape cannot be known."""


class AlreadyExistsError(OpError):
    """A file is in the way."""


class OutOfRangeError(OpError):
    """What a script raises, or catches, at the end of its input."""


if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)

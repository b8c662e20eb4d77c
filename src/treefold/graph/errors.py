"""What `Session.run` raises when an operation fails."""

from typing import Any

__all__ = [
    "FailedPreconditionError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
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
    """A checkpoint lacks a variable."""


class UnimplementedError(OpError):
    """The result's shape cannot be known."""

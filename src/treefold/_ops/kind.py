"""What all kinds of recorded call have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from torch import Tensor

from treefold._ir.signature import Kind, Signature
from treefold._ir.structure import Details, Erased, Structure, statics
from treefold._ir.values import changed_after_recording
from treefold._ops.guard import NO_GUARD
from treefold._ops.target import Target
from treefold._torch.internals import version
from treefold._torch.mode import Mode


class CallKind(Kind):
    """A kind of call that examples make. `title` gives a target's name, when one is needed."""

    guard = NO_GUARD

    def __init__(
        self, target: Target, pattern: Structure, mode: Mode, title: Callable[[Target], str]
    ) -> None:
        self.target, self.pattern, self.mode, self._title = target, pattern, mode, title
        self.statics = [x for x in statics(pattern) if type(x) is not Erased]
        self.shared = [x for x in self.statics if isinstance(x, Tensor)]
        """The tensors among its arguments that are not stacked."""
        self._versions = list(map(version, self.shared))
        self.signatures: dict[Details, Signature[Self]] = {}
        """The signatures of this kind that a recorder has put on its tape."""

    @property
    def name(self) -> str:
        return self._title(self.target)

    def require_unchanged(self) -> None:
        """Raise if a shared argument was written to between the call and its step."""
        for tensor, before in zip(self.shared, self._versions, strict=True):
            if version(tensor) != before:
                raise changed_after_recording(tensor)

    def undone(self) -> AbstractContextManager[None]:
        """Open a block in which steps leave no change in Python's state."""
        return nullcontext()


Recorded = Signature[CallKind]
"""The signature of a call that an example has made."""

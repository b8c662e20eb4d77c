"""Why some code is not traced, or its calls do not share a step, and what a user can do about it.

>>> reason = Reason(Cause.READ, "reads a value", "model.py:41")
>>> print(f"encode {reason}.\\n{reason.remedy}")
encode reads a value at model.py:41.
Use torch.where, or move the code between reads into a function of its own.
"""

from enum import Enum
from typing import NamedTuple


class Cause(Enum):
    """The category of a reason. Its value is the remedy."""

    READ = "Use torch.where, or move the code between reads into a function of its own."
    FIXED_SIZE = (
        "If that line loops, move its body into a function of its own. If it gives a size to one "
        "of math's functions or to FloatTensor, write n ** 0.5 or torch.tensor(n) instead."
    )
    SHAPE_FROM_VALUES = "Move the code before and after it into functions of their own."
    ARGUMENT = "Pass it only the tensors and numbers that it needs."
    HOOKS = "Remove them when they are not needed."
    CHANGING_STATE = "Pass it as an argument, or return it."
    RESIZED = "Give each example its own part of that tensor."
    MANY_KINDS = "Move the part that repeats into a function, or stack its lists into tensors."
    EFFECT = "Move that out of it."
    MIXED_ROWS = "If it is meant to, give td.batched mixes_rows=True."
    NO_RULE = "Write that call with other torch functions."
    MARKED = "Nothing: its operations are batched as they are."
    LITTLE_WORK = "Nothing: there is too little to gain."
    OTHER = "Move that into a function of its own, so that the rest can be traced."


class Reason(NamedTuple):
    """One obstacle. It prints as the rest of a sentence whose subject is the code."""

    cause: Cause
    what: str
    line: str = ""
    """The user's line, such as `model.py:41`, if it is known."""

    @property
    def remedy(self) -> str:
        return self.cause.value

    def __str__(self) -> str:
        return f"{self.what} at {self.line}" if self.line else self.what

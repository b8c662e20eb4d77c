"""Why some code is not traced, or its calls do not share a step, and what a user can do about it.

>>> reason = Reason(Cause.READ, "reads a value", "model.py:41")
>>> print(f"encode {reason}. {reason.remedy}")
encode reads a value at model.py:41. Use torch.where, or mark only the code between reads.
"""

from enum import Enum
from typing import NamedTuple


class Cause(Enum):
    """The category of a reason. Its value is the remedy."""

    READ = "Use torch.where, or mark only the code between reads."
    FIXED_SIZE = (
        "For a loop, move its body into a method and mark that. For arithmetic, write n ** 0.5 or "
        "torch.tensor(n).log() in place of math's functions."
    )
    SHAPE_FROM_VALUES = "Multiply by the mask, or mark only the code before and after."
    ARGUMENT = "Pass it only the tensors and numbers that it needs."
    HOOKS = "Mark only the parts that have none."
    CHANGING_STATE = "Pass it as an argument, or return it."
    MANY_KINDS = "Mark the cell that it repeats instead, or stack its lists into tensors."
    EFFECT = "Move that out of it."
    MIXED_ROWS = "If it is meant to, give td.batched mixes_rows=True."
    NO_RULE = "Write that call with other torch functions."
    OTHER = "Mark only the code before and after."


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

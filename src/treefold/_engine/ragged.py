"""Groups of different lengths, held without padding."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor


# A dataclass, because that is one of the few containers in which DDP looks for outputs.
@dataclass(frozen=True, eq=False)
class Ragged:
    """A batch of lists: group `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is a tensor, or another `Ragged` for lists of lists.

    >>> import torch
    >>> scores = Ragged(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 2, 3]))
    >>> scores.lengths
    tensor([2, 0, 1])
    >>> scores[0]
    tensor([1., 2.])
    """

    values: Any
    offsets: Tensor

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __getitem__(self, index: int | slice) -> Any:
        """One group's values, or a `Ragged` of a run of groups."""
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise ValueError(f"a Ragged can only be sliced with step 1, not {step}")
            offsets = self.offsets[start : max(start, stop) + 1]
            return Ragged(self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"group {index} is out of range for a Ragged of {len(self)} groups")
        index %= len(self)
        return self.values[slice(*self.offsets[index : index + 2].tolist())]

    def __iter__(self) -> Iterator[Any]:
        if isinstance(
            self.values, Tensor
        ):  # slices would each get a gradient the size of the whole
            return iter(tuple(self.values.split(self.lengths.tolist())))
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

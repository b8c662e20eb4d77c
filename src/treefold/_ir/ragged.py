"""`Ragged`: a batch of lists of different lengths, as one tensor of members and their offsets."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treefold._torch.mode import TRAINING


# A dataclass, because that is one of the few containers in which DDP looks for outputs.
@dataclass(frozen=True, eq=False)
class Ragged:
    """A batch of lists: group `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` is a tensor, or another `Ragged` for lists of lists. Every method is differentiable.

    >>> scores = Ragged(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 2, 3]))
    >>> scores.lengths
    tensor([2, 0, 1])
    >>> scores[0]
    tensor([1., 2.])
    >>> scores.sum()
    tensor([3., 0., 3.])
    """

    values: Any
    offsets: Tensor

    @classmethod
    def from_padded(cls, x: Tensor, lengths: Tensor | Sequence[int]) -> "Ragged":
        """The first `lengths[i]` members of each `x[i]`."""
        sizes = torch.as_tensor(lengths, device=x.device)
        if x.dim() < 2 or sizes.shape != x.shape[:1] or (len(x) and sizes.is_floating_point()):
            raise ValueError(
                "from_padded needs x of shape [groups, longest, ...] and an integer length for "
                f"each group, not shapes {list(x.shape)} and {list(sizes.shape)}"
            )
        if ((sizes < 0) | (sizes > x.shape[1])).any():
            raise ValueError(f"lengths must be from 0 to {x.shape[1]}: {sizes.tolist()!s:.80}")
        mask = torch.arange(x.shape[1], device=x.device) < sizes[:, None]
        return cls(x[mask], offsets_of(sizes))

    @classmethod
    def from_packed(cls, packed: PackedSequence) -> "Ragged":
        """The sequences of a `PackedSequence`, in the order that they had before it sorted them."""
        sizes, device = packed.batch_sizes.to(packed.data.device), packed.data.device
        ranks = packed.unsorted_indices
        ranks = torch.arange(int(sizes[0]), device=device) if ranks is None else ranks
        lengths = torch.searchsorted(-sizes, -ranks)
        groups = cls(packed.data, offsets_of(lengths))
        return groups.with_values(packed.data.index_select(0, groups._packed_rows(sizes, ranks)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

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
        group = self.values[slice(*self.offsets[index : index + 2].tolist())]
        return as_group(group) if isinstance(group, Tensor) else group

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.values, Ragged):
            return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))
        # Slices would each get a gradient the size of the whole.
        return map(as_group, self.values.split(self.lengths.tolist()))

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def sum(self) -> Tensor:
        """Each group's sum, `[groups, ...]`. An empty group gives zeros, in `mean` to `min` too."""
        values = self._tensor
        if not (values.is_floating_point() or values.is_complex()):
            values = values.long()
        # Low-precision additions one after another would stall at a few hundred members.
        wide = values.float() if values.element_size() < 4 else values
        zeros = wide.new_zeros(self._groups, *wide.shape[1:])
        return zeros.index_add_(0, self._owners, wide).to(values.dtype)

    def mean(self) -> Tensor:
        return self.sum() / self._along_rows(self.lengths.clamp(min=1))

    def max(self) -> Tensor:
        """Each group's largest values. On a tie the first member gets the gradient."""
        return self._extreme("amax")

    def min(self) -> Tensor:
        return self._extreme("amin")

    def logsumexp(self) -> Tensor:
        """An empty group gives -inf."""
        shift, exponentials = self._exponentials()
        empty = self._along_rows(self.lengths == 0)
        totals = exponentials.sum().masked_fill(empty, 1)  # log(0) has no second derivative
        return (totals.log() + shift).masked_fill(empty, -math.inf)

    def softmax(self) -> "Ragged":
        """Weights that sum to one over each group's members."""
        _, exponentials = self._exponentials()
        return self.with_values(exponentials.values / self.expand(exponentials.sum()))

    def expand(self, x: Tensor) -> Tensor:
        """Repeat each group's row of `x` for each of its members."""
        if x.shape[:1] != (self._groups,):
            raise ValueError(
                f"expand needs a row for each of {len(self)} groups, not shape {list(x.shape)}"
            )
        return x.index_select(0, self._owners)

    def with_values(self, values: Any) -> "Ragged":
        """The same groups of other values."""
        if _rows(values) != _rows(self.values):
            raise ValueError(
                f"with_values needs a row for each of {len(self.values)} members, not {len(values)}"
            )
        result = Ragged(values, self.offsets)
        if "_owners" in vars(self):
            vars(result)["_owners"] = self._owners
        return result

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """As `Tensor.to`. The offsets follow to the device, and stay integers."""
        values = self.values.to(*args, **kwargs)
        return Ragged(values, self.offsets.to(getattr(values, "offsets", values).device))

    def to_padded(self, value: float = 0) -> tuple[Tensor, Tensor]:
        """`[groups, longest, ...]`, and a mask `[groups, longest]` that is true at real members."""
        values, lengths = self._tensor, self.lengths
        longest = int(lengths.max()) if len(self) else 0
        mask = torch.arange(longest, device=lengths.device) < lengths[:, None]
        padded = values.new_full((len(self), longest, *values.shape[1:]), value)
        return padded.index_put((mask,), values), mask

    def to_packed(self) -> PackedSequence:
        """For `nn.LSTM`, `GRU` and `RNN`. Their last states are in the order of the groups."""
        lengths, order = self.lengths.sort(descending=True, stable=True)
        if not len(self) or not lengths[-1]:
            raise ValueError("a PackedSequence cannot hold an empty group, or no group at all")
        sizes = torch.searchsorted(-lengths, -torch.arange(int(lengths[0]), device=order.device))
        ranks = order.argsort()
        data = self._tensor.index_select(0, self._packed_rows(sizes, ranks).argsort())
        return PackedSequence(data, sizes.cpu(), order, ranks)

    def _packed_rows(self, batch_sizes: Tensor, ranks: Tensor) -> Tensor:
        """Each member's row in a `PackedSequence`, given each group's rank by length."""
        owners = self._owners
        times = torch.arange(len(owners), device=owners.device) - self.offsets[owners]
        return offsets_of(batch_sizes)[times] + ranks[owners]

    def to_nested(self) -> Tensor:
        """A jagged `torch.nested` tensor over the same values."""
        return torch.nested.nested_tensor_from_jagged(self._tensor, self.offsets)

    @property
    def _groups(self) -> int:
        """`len`, which stays symbolic in a trace."""
        return self.offsets.shape[0] - 1

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self.values, Tensor):
            raise TypeError(
                "this Ragged holds lists of lists. Reduce the inner ones first, as in "
                "ragged.with_values(ragged.values.sum())."
            )
        return self.values

    @cached_property
    def _owners(self) -> Tensor:
        """The group of each member."""
        with TRAINING.entered():  # it is kept, and backward cannot save an inference tensor
            return torch.repeat_interleave(self.lengths.long(), output_size=_rows(self.values))

    def _along_rows(self, x: Tensor) -> Tensor:
        return x.view(x.shape[0], *[1] * (self._tensor.dim() - 1))

    def _reduced(self, x: Tensor, how: str, empty: int) -> Tensor:
        owners = self._along_rows(self._owners).expand_as(x)
        start = x.new_full((self._groups, *x.shape[1:]), empty)
        return start.scatter_reduce_(0, owners, x, how, include_self=False)

    def _extreme(self, how: str) -> Tensor:
        values, members = self._tensor, self._tensor.shape[0]
        best = self._reduced(values.detach(), how, 0)
        if not values.requires_grad:
            return best
        # The derivative of scatter_reduce shares a gradient out, to the zeros it starts from too.
        hits = (values == self.expand(best)) | values.isnan()
        places = self._along_rows(torch.arange(members, device=values.device))
        first = self._reduced(places.where(hits, members), "amin", members)
        return torch.cat([values, values.new_zeros(1, *values.shape[1:])]).gather(0, first)

    def _exponentials(self) -> tuple[Tensor, "Ragged"]:
        """A shift for each group that prevents overflow, and the exponentials after it."""
        shift = self._reduced(self._tensor.detach(), "amax", 0).nan_to_num(0, 0, 0)
        return shift, self.with_values((self.values - self.expand(shift)).exp())


def _rows(values: Any) -> int:
    if isinstance(values, Ragged):
        return values._groups
    return values.shape[0] if isinstance(values, Tensor) and values.dim() else len(values)


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.long().cumsum(0), (1, 0))


def as_group(rows: Tensor) -> Tensor:
    """Mark a new tensor as one group, which operations take as a list of its rows."""
    vars(rows)["_treefold_group"] = True
    return rows


def is_group(tensor: Tensor) -> bool:
    return hasattr(tensor, "_treefold_group")

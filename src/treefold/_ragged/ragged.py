"""`Ragged`: a batch of lists of different lengths, as one tensor of members and their offsets."""

import math
import operator
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treefold._device.transfers import known_numbers, numbers_of, with_numbers
from treefold._ragged.arrays import Ints, bounds, ranges
from treefold._ragged.sizes import on_device
from treefold._torch.mode import TRAINING


# A dataclass, because that is one of the few containers in which DDP looks for outputs.
@dataclass(frozen=True, eq=False)
class Ragged:
    """A batch of lists: group `i` is `values[offsets[i]:offsets[i + 1]]`.

    Every method is differentiable.

    Args:
        values: All members, group after group. For lists of lists, another `Ragged`.
        offsets: The bounds of the groups: 0, and then where each ends.

    Examples:
        >>> scores = td.Ragged(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 2, 2, 3]))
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
        """Make groups of the first `lengths[i]` members of each `x[i]`."""
        sizes = numbers_of(torch.as_tensor(lengths))
        if x.dim() < 2 or sizes.shape != x.shape[:1] or (len(x) and sizes.dtype.kind == "f"):
            raise ValueError(
                "from_padded needs x of shape [groups, longest, ...] and an integer length for "
                f"each group, not shapes {list(x.shape)} and {list(sizes.shape)}"
            )
        if ((sizes < 0) | (sizes > x.shape[1])).any():
            raise ValueError(f"lengths must be from 0 to {x.shape[1]}: {sizes.tolist()!s:.80}")
        places = ranges(np.arange(len(x)) * x.shape[1], sizes.astype(np.int64))
        values = x.flatten(0, 1).index_select(0, on_device(places, x.device))
        return cls(values, on_device(bounds(sizes), x.device))

    @classmethod
    def from_packed(cls, packed: PackedSequence) -> "Ragged":
        """Make groups of the sequences in a `PackedSequence`, in their order before sorting."""
        data, sizes, ranks = packed.data, packed.batch_sizes.numpy(), packed.unsorted_indices
        places = np.arange(sizes[0]) if ranks is None else numbers_of(ranks)
        lengths = np.searchsorted(-sizes, -places)
        rows = on_device(_packed_rows(lengths, sizes, places), data.device)
        return cls(data.index_select(0, rows), on_device(bounds(lengths), data.device))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int | slice) -> Any:
        """Return one group's values, or for a slice a `Ragged` of those groups."""
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step != 1:
                raise ValueError(f"a Ragged can only be sliced with step 1, not {step}")
            edges = numbers_of(self.offsets)[part := slice(start, max(start, stop) + 1)]
            offsets = with_numbers(self.offsets[part] - edges.item(0), edges - edges[0])
            return Ragged(self.values[edges.item(0) : edges.item(-1)], offsets)
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"group {index} is out of range for a Ragged of {len(self)} groups")
        index %= len(self)
        group = self.values[slice(*numbers_of(self.offsets)[index : index + 2].tolist())]
        return as_group(group) if isinstance(group, Tensor) else group

    def __iter__(self) -> Iterator[Any]:
        edges = numbers_of(self.offsets)
        if isinstance(self.values, Ragged):
            return (self.values[start:stop] for start, stop in pairwise(edges.tolist()))
        # Slices would each get a gradient the size of the whole.
        return map(as_group, self.values.split(np.diff(edges).tolist()))

    @property
    def lengths(self) -> Tensor:
        """The number of members in each group."""
        lengths, edges = self.offsets.diff(), known_numbers(self.offsets)
        return lengths if edges is None else with_numbers(lengths, np.diff(edges))

    def sum(self) -> Tensor:
        """Sum each group, giving `[groups, ...]`. An empty group gives zeros."""
        values = self._tensor
        if not (values.is_floating_point() or values.is_complex()):
            values = values.long()
        # Low-precision additions one after another would stall at a few hundred members.
        wide = values.float() if values.element_size() < 4 else values
        zeros = wide.new_zeros(self._groups, *wide.shape[1:])
        return zeros.index_add_(0, self._owners, wide).to(values.dtype)

    def mean(self) -> Tensor:
        """Return each group's mean. An empty group gives zeros."""
        return self.sum() / self._along_rows(self.lengths.clamp(min=1))

    def max(self) -> Tensor:
        """Return each group's maximum, or zeros if it is empty.

        On a tie the first member gets the gradient.
        """
        return self._extreme("amax")

    def min(self) -> Tensor:
        """Return each group's minimum, or zeros if it is empty."""
        return self._extreme("amin")

    def logsumexp(self) -> Tensor:
        """Return each group's `log(sum(exp(x)))`. An empty group gives -inf."""
        shift, exponentials = self._exponentials()
        empty = self._along_rows(self.lengths == 0)
        totals = exponentials.sum().masked_fill(empty, 1)  # log(0) has no second derivative
        return (totals.log() + shift).masked_fill(empty, -math.inf)

    def softmax(self) -> "Ragged":
        """Return weights that sum to one over each group's members."""
        _, exponentials = self._exponentials()
        return self.with_values(exponentials.values / self.expand(exponentials.sum()))

    def expand(self, x: Tensor) -> Tensor:
        """Repeat each group's row of `x` for each of its members."""
        if x.shape[:1] != (self._groups,):
            raise ValueError(
                f"expand needs a row for each of {len(self)} groups, not shape {list(x.shape)}"
            )
        return x.index_select(0, self._owners)

    def with_values(self, values: "Tensor | Ragged") -> "Ragged":
        """Return a `Ragged` with the same groups and other values."""
        if _rows(values) != _rows(self.values):
            raise ValueError(
                f"with_values needs a row for each of {len(self.values)} members, not {len(values)}"
            )
        result = Ragged(values, self.offsets)
        if "_owners" in vars(self):
            vars(result)["_owners"] = self._owners
        return result

    def to(self, *args: object, **kwargs: object) -> "Ragged":
        """Convert the values as `Tensor.to` does. The offsets change only their device."""
        values = self.values.to(*args, **kwargs)
        return Ragged(values, self.offsets.to(getattr(values, "offsets", values).device))

    def to_padded(self, value: float = 0) -> tuple[Tensor, Tensor]:
        """Return `[groups, longest, ...]`, and a mask `[groups, longest]` of the real members."""
        values, lengths = self._tensor, np.diff(numbers_of(self.offsets))
        longest, device = int(lengths.max(initial=0)), values.device
        mask = torch.arange(longest, device=device) < self.lengths[:, None]
        places = on_device(ranges(np.arange(len(self)) * longest, lengths), device)
        cells = values.new_full((len(self) * longest, *values.shape[1:]), value)
        return cells.index_put((places,), values).unflatten(0, (len(self), longest)), mask

    def to_packed(self) -> PackedSequence:
        """Pack the groups for `nn.LSTM`, `GRU` or `RNN`, whose last states keep their order."""
        lengths, device = np.diff(numbers_of(self.offsets)), self._tensor.device
        if not len(self) or not lengths.all():
            raise ValueError("a PackedSequence cannot hold an empty group, or no group at all")
        order = np.argsort(-lengths, kind="stable")
        sizes, ranks = np.searchsorted(-lengths[order], -np.arange(lengths.max())), order.argsort()
        rows = on_device(_packed_rows(lengths, sizes, ranks).argsort(), device)
        indices = on_device(order, device), on_device(ranks, device)
        return PackedSequence(self._tensor.index_select(0, rows), torch.from_numpy(sizes), *indices)

    def to_nested(self) -> Tensor:
        """Return a jagged `torch.nested` tensor over the same values."""
        return torch.nested.nested_tensor_from_jagged(self._tensor, self.offsets)

    @property
    def _groups(self) -> int:
        """The number of groups. Unlike `len`, it stays symbolic in a trace."""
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
        first = self._reduced(places.masked_fill(~hits, torch.iinfo(torch.long).max), "amin", 0)
        return self.with_values(values.where(places == self.expand(first), 0)).sum()

    def _exponentials(self) -> tuple[Tensor, "Ragged"]:
        """Return a shift for each group that prevents overflow, and the shifted exponentials."""
        shift = self._reduced(self._tensor.detach(), "amax", 0).nan_to_num(0, 0, 0)
        return shift, self.with_values((self.values - self.expand(shift)).exp())


def _rows(values: Sized) -> int:
    if isinstance(values, Ragged):
        return values._groups
    return values.shape[0] if isinstance(values, Tensor) and values.dim() else len(values)


def _packed_rows(lengths: Ints, batch_sizes: Ints, ranks: Ints) -> Ints:
    """Return each member's row in a `PackedSequence`, given each group's rank by length."""
    return bounds(batch_sizes)[ranges(0, lengths)] + ranks.repeat(lengths)


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.long().cumsum(0), (1, 0))


def as_group(rows: Tensor) -> Tensor:
    """Mark a new tensor as one group, which operations take as a list of its rows."""
    vars(rows)["_treefold_group"] = True
    return rows


def is_group(tensor: Tensor) -> bool:
    return hasattr(tensor, "_treefold_group")

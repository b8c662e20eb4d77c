"""The TreeLSTM cells of Tai, Socher and Manning (2015)."""

import torch
from torch import Tensor, nn

from treefold._ragged.ragged import Ragged

State = tuple[Tensor, Tensor]


class BinaryTreeLSTM(nn.Module):
    """A TreeLSTM cell for trees with inputs at the leaves and two ordered children elsewhere.

    `cell(x)` is the state `(h, c)` of a leaf, and `cell(left, right)` that of the parent of two
    states. Each child has its own forget gate, which sees both children.

    Args:
        input_size: The width of `x`.
        hidden_size: The width of `h` and of `c`.

    Examples:
        >>> cell = td.batched(td.nn.BinaryTreeLSTM(input_size=8, hidden_size=4))
        >>> h, c = cell(cell(torch.randn(8)), cell(torch.randn(8)))
        >>> h.shape
        torch.Size([4])
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.leaf = nn.Linear(input_size, 3 * hidden_size)
        self.join = nn.Linear(2 * hidden_size, 5 * hidden_size)

    def forward(self, first: Tensor | State, right: State | None = None, /) -> State:
        """The states `(h, c)` of a batch of leaves, from their inputs, or of parents."""
        if isinstance(first, Tensor) != (right is None):
            raise TypeError("call the cell with a leaf's input, or with two children's (h, c)")
        if right is None:
            i, o, u = self.leaf(first).chunk(3, dim=-1)
            c = i.sigmoid() * u.tanh()
        else:
            (left_h, left_c), (right_h, right_c) = first, right
            gates = self.join(torch.cat([left_h, right_h], dim=-1))
            i, o, u, left_f, right_f = gates.chunk(5, dim=-1)
            c = i.sigmoid() * u.tanh() + left_f.sigmoid() * left_c + right_f.sigmoid() * right_c
        return o.sigmoid() * c.tanh(), c


class ChildSumTreeLSTM(nn.Module):
    """A TreeLSTM cell for trees with an input at every node and any number of children.

    `cell(x, children)` is the state `(h, c)` of a node, given the list of its children's states.
    Each child has its own forget gate. For a leaf, give `[]` or nothing.

    Args:
        input_size: The width of `x`.
        hidden_size: The width of `h` and of `c`.

    Examples:
        >>> cell = td.batched(td.nn.ChildSumTreeLSTM(input_size=8, hidden_size=4))
        >>> leaves = [cell(torch.randn(8), []) for _ in range(3)]
        >>> h, c = cell(torch.randn(8), leaves)
        >>> h.shape
        torch.Size([4])
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size, self.hidden_size = input_size, hidden_size
        self.input_gates = nn.Linear(input_size, 3 * hidden_size)
        self.sum_gates = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.input_forget = nn.Linear(input_size, hidden_size)
        self.child_forget = nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x: Tensor, children: tuple[Ragged, Ragged] | None = None) -> State:
        """The states `(h, c)` of a batch of nodes, from their inputs and their children's."""
        gates, kept = self.input_gates(x), None
        if children is not None:
            h, c = children
            gates = gates + self.sum_gates(h.sum())
            forget = (h.expand(self.input_forget(x)) + self.child_forget(h.values)).sigmoid()
            kept = h.with_values(forget * c.values).sum()
        i, o, u = gates.chunk(3, dim=-1)
        memory = i.sigmoid() * u.tanh()
        if kept is not None:
            memory = memory + kept
        return o.sigmoid() * memory.tanh(), memory

    _empty_list_is_none = True  # so `td.batched` need not know the type of a leaf's `[]`

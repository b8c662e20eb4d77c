"""Ready cells. They are ordinary modules over a batch of rows; mark them with `td.batched`."""

from treefold._shipping import publish as _publish
from treefold.nn._tree_lstm import BinaryTreeLSTM, ChildSumTreeLSTM

__all__ = ["BinaryTreeLSTM", "ChildSumTreeLSTM"]
_publish(globals())

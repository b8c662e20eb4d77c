"""FractalNet (Larsson et al., 2017), with drop-path."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch

import treefold.graph as tf
from treefold._blocks.inference import tie
from treefold._blocks.layers import TensorLayer
from treefold._blocks.types import TensorType
from treefold.graph._ops.random import draw
from treefold.graph._state.variables import top_level

_BOTH, _SHORT, _LONG = range(3)
Path = tuple[int, ...]


class FractalNet(TensorLayer):
    """A layer that is a fractal of smaller layers. It gives a tensor of the type that it takes.

    It has blocks in a row, each of which mixes one layer with two copies of a shallower block.
    With `drop_path`, each run drops branches at random: either join by join, or by keeping one
    depth throughout.

    Args:
        num_fractal_blocks: The number of blocks in the row.
        fractal_block_depth: The depth of each. At 0, a block is one layer.
        base_layer_builder: Makes each layer, when called with `name=`.
        mixer: Joins the short and the long branch. By default their mean.
        drop_path: Whether to drop branches. The attribute can be set at any time.
        p_local_drop_path: The probability that a run drops join by join.
        p_drop_base_case: The probability that a join then loses its short branch.
        p_drop_recursive_case: The probability that it loses its long branch.

    Examples:
        >>> net = td.FractalNet(1, 1, lambda name: lambda x: x + 1)
        >>> (td.Vector(1) >> net).eval([0], tolist=True)  # the mean of one layer and two
        [1.5]
    """

    def __init__(
        self,
        num_fractal_blocks: int,
        fractal_block_depth: int,
        base_layer_builder: Callable[..., Any],
        mixer: Callable[[Any, Any], Any] | None = None,
        drop_path: bool = False,
        p_local_drop_path: float = 0.5,
        p_drop_base_case: float = 0.25,
        p_drop_recursive_case: float = 0.25,
        name: str | None = None,
    ) -> None:
        super().__init__(name_or_scope=name)
        self.drop_path = drop_path
        self._blocks, self._depth = num_fractal_blocks, fractal_block_depth
        self._mixer = mixer or (lambda a, b: (a + b) / 2)
        self._chances = p_local_drop_path, p_drop_base_case, p_drop_recursive_case
        bits = [x for length in range(self._depth + 1) for x in product((0, 1), repeat=length)]
        paths = sorted((block, *x) for block in range(self._blocks) for x in bits)
        with tf.variable_scope(self.variable_scope):
            self._layers = {
                path: base_layer_builder(name="_".join(map(str, ("block", *path))))
                for path in paths
            }
        self._joins = [path for path in paths if len(path) <= self._depth]
        with top_level():  # so that all steps of a run make the same choices
            self._choices = draw("drop_path", self._choose, [], tf.int64, (len(self._joins),))

    def _choose(self, generator: Any) -> torch.Tensor:
        local, lose_short, lose_long = self._chances
        levels = torch.tensor([len(path) - 1 for path in self._joins], dtype=torch.int64)
        if not self.drop_path:
            return torch.full_like(levels, _BOTH)
        if torch.rand((), generator=generator) < local:
            luck = torch.rand(len(levels), generator=generator)
            return torch.where(luck < lose_short, _LONG, (luck < lose_short + lose_long) * _SHORT)
        kept = torch.randint(self._depth + 1, (), generator=generator)
        return torch.where(levels < kept, _LONG, _SHORT)

    def _infer(self) -> None:
        tie(self._in, self._out)
        if not isinstance(self.input_type, TensorType | None):
            self._in.refuse("a tensor")

    def _create(self) -> dict[str, tf.Variable]:
        for layer in self._layers.values():
            if isinstance(layer, TensorLayer):
                layer.set_input_type(self.input_type).create_variables()
        return {}

    def _apply(self, x: tf.Tensor) -> Any:
        for block in range(self._blocks):
            x = self._fractal((block,), x)
        return x

    def _fractal(self, path: Path, x: Any) -> Any:
        short = self._layers[path](x)
        if path not in self._joins:
            return short
        long = self._fractal((*path, 1), self._fractal((*path, 0), x))
        choice = self._choices[self._joins.index(path)]
        alone = tf.cond(tf.equal(choice, _SHORT), lambda: short, lambda: long)
        return tf.cond(tf.equal(choice, _BOTH), lambda: self._mixer(short, long), lambda: alone)

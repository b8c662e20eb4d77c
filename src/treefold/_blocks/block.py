"""What all blocks share.

`>>`, `reads` and slicing make other blocks, which build on this module, so they import late.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from treefold._blocks.compilable import Compilable
from treefold._blocks.evaluation import depth_of, evaluate
from treefold._blocks.inference import IOBase
from treefold._blocks.standalone import program_for, weights_of

CONVERTERS: list[Callable[[Any], "Block | None"]] = []


def convert_to_block(block_like: Any) -> "Block":
    """Make a block of a layer, module, tensor or container. Blocks do this to their parts.

    Args:
        block_like: A block, or something that stands for one.

    Returns:
        A block as it is, a `Function` for a layer, module or `batched` operation, a `FromTensor`
        for a tensor, variable or array, and a `Record` for a dict, list or tuple.

    Raises:
        TypeError: It is none of these. Wrap a function in `Function` or `InputTransform`.

    Examples:
        >>> td.convert_to_block((td.Scalar(), td.Vector(2))).eval((1, [2, 3]), tolist=True)
        (1.0, [2.0, 3.0])
    """
    if isinstance(block_like, Block):
        return block_like
    for convert in CONVERTERS:
        if (block := convert(block_like)) is not None:
            return block
    hint = " Wrap a function in td.Function or td.InputTransform." if callable(block_like) else ""
    raise TypeError(f"{block_like!r:.60} is not a block, and cannot be made one.{hint}")


class Piped:
    """Something that `>>` works on."""

    def __rshift__(self, other: Any) -> "Block":
        from treefold._blocks.combinators import Pipe

        return Pipe(self, other)

    def __rrshift__(self, other: Any) -> "Block":
        from treefold._blocks.combinators import Pipe

        return Pipe(other, self)


class _Children(list["Block"]):
    """Fold's list of a block's parts. Calling it is torch's method, which gives submodules."""

    def __init__(self, block: "Block") -> None:
        super().__init__(block._inside())
        self._block = block

    def __call__(self) -> Iterator[nn.Module]:
        return nn.Module.children(self._block)


class Block(Compilable, Piped, nn.Module):
    """The base of blocks: a function of one example, with an input type and an output type.

    `a >> b` feeds `a` to `b`. Calling a block applies it to one example's values, as under
    `autobatch`. It is a module, so that a module that holds it finds its weights. Its type
    methods are those of `IOBase`.

    Args:
        children: The blocks directly inside it.
        input_type: What it takes, or None to infer that.
        output_type: What it gives, or None to infer that.

    Examples:
        >>> block = td.Vector(2) >> td.Function(torch.neg)
        >>> block.eval([1, 2])
        array([-1., -2.], dtype=float32)
    """

    _children: list["Block"]

    def __init__(
        self,
        children: Sequence["Block"] = (),
        input_type: Any = None,
        output_type: Any = None,
        name: str | None = None,
    ) -> None:
        vars(self).update(vars(nn.Module()))  # its constructor would assign `_modules`
        IOBase.__init__(self, input_type, output_type, name)
        self._children = list(children)
        self._program = None
        self._listen(*children)

    def eval(  # type: ignore[override]
        self,
        inp: Any,
        feed_dict: Any = None,
        session: Any = None,
        tolist: bool = False,
        use_while_loop: bool = True,
    ) -> Any:
        """Run the block on one example, without gradients.

        It uses the variables of `session` or the default one, initialising any that are missing,
        and without a session the model's own.

        Args:
            inp: The example. Give None to a block that takes nothing.
            feed_dict: Values for the placeholders that the block uses.
            session: The session whose variables to use.
            tolist: Give Python numbers and lists in place of arrays.
            use_while_loop: Ignored.

        Returns:
            The result in NumPy arrays, or `(result, metrics)` if the block has a `Metric`.

        Raises:
            TypeError: The block takes something other than a Python object or nothing.
        """
        return evaluate(self, inp, feed_dict, session, tolist)

    @property
    def children(self) -> _Children:
        """The blocks directly inside this one."""
        return _Children(self)

    def max_depth(self, inp: Any) -> int:
        """Measure the longest chain of operations that an example needs.

        Args:
            inp: The example.

        Returns:
            The number of operations in that chain.
        """
        return depth_of(self, inp)

    def __call__(self, *inputs: Any) -> Any:
        """Apply the block to one example's values, batched with all else under `autobatch`."""
        value = inputs[0] if len(inputs) == 1 else inputs or None
        return program_for(self, value)(value)

    def reads(self, *sources: Any) -> Self:
        """Feed this block from others, in the composition whose scope is open.

        Args:
            *sources: Blocks, or items such as `block[0]`. Several arrive as a tuple.

        Returns:
            This block.

        Raises:
            AssertionError: No composition's scope is open.
        """
        from treefold._blocks.composition import current_composition

        current_composition().connect(sources, self)
        return self

    def __getitem__(self, key: Any) -> Any:
        """An item of the output as a source in a composition, or a slice of it."""
        if isinstance(key, slice):
            from treefold._blocks.selection import GetItem

            return GetItem(key).reads(self)
        return Source(self, (self._position(key),))

    def _inside(self) -> list["Block"]:
        return self._children

    def _position(self, key: Any) -> Any:
        return key

    def _neighbours(self) -> list[IOBase]:
        return [*self._listeners, *self._children]

    def _details(self) -> dict[str, Any]:
        return {}

    @property
    def _modules(self) -> dict[str, Any]:  # type: ignore[override]
        return {"block": weights_of(self)}

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value  # blocks inside it are no submodules: they may form cycles

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"_kernel": "_batch_function", "_kernel_input": "_batch_input"}  # since b897a72
        vars(self).update({renamed.get(name, name): x for name, x in state.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __repr__(self) -> str:
        parts = [f"td.{type(self).__name__.lstrip('_')}", *[repr(self.name)] * bool(self.name)]
        return f"<{' '.join(parts + [f'{k}={v!r}' for k, v in self._details().items()])}>"

    __iter__ = None


@dataclass(frozen=True)
class Source:
    """A block's output, or an item of it."""

    block: Block
    path: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> "Source":
        return Source(self.block, (*self.path, key))

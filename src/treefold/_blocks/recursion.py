"""Blocks that refer to themselves, to any depth."""

from typing import Any

from treefold._blocks.block import Block, convert_to_block
from treefold._blocks.compilable import Builder, Closure
from treefold._blocks.inference import IOBase, on_failure, tie, transaction
from treefold._blocks.run import Run
from treefold._blocks.trail import blame
from treefold._pause.runner import fork, is_deep, too_deep

_LOOK_EVERY = 8  # levels, at how deep Python's stack is


class ForwardDeclaration(IOBase):
    """A stand-in for a block that is defined later, so that a block can contain itself.

    It is not a block. Calling it gives one that refers to what `resolve_to` is later given.

    Args:
        input_type: What the block takes, or None to infer that.
        output_type: What it gives, or None to infer that.

    Raises:
        ValueError: It is called after it was resolved.

    Examples:
        >>> tree = td.ForwardDeclaration(td.PyObjectType(), "float32")
        >>> total = td.OneOf(type, {int: td.Scalar(), list: td.Map(tree()) >> td.Sum()})
        >>> tree.resolve_to(total)
        >>> total.eval([1, [2, [3]]], tolist=True)
        6.0
    """

    def __init__(
        self, input_type: Any = None, output_type: Any = None, name: str | None = None
    ) -> None:
        super().__init__(input_type, output_type, name)
        self._target: list[Block] = []

    def __call__(self) -> Block:
        if self._target:
            raise ValueError("this declaration is resolved already, so use the block itself")
        return _Reference(self)

    def resolve_to(self, target_block: Any) -> None:
        """Define the block that the references stand for.

        Args:
            target_block: The block, which may contain those references.

        Raises:
            ValueError: It is resolved already.
            TypeError: The block's types differ from the declared ones.
        """
        if self._target:
            raise ValueError("this declaration is resolved already")
        with transaction():
            self._target.append(convert_to_block(target_block))
            on_failure(self._target.clear)
            self._listen(*self._target)

    def _infer(self) -> None:
        for target in self._target:
            tie(self._in, target._in)
            tie(self._out, target._out)


class _Reference(Block):
    def __init__(self, declaration: ForwardDeclaration) -> None:
        self._declaration = declaration
        super().__init__(name=declaration.name)
        self._children = declaration._target
        self._listen(declaration)

    def _inside(self) -> list[Block]:
        return []  # so that a walk over the children ends

    def _infer(self) -> None:
        tie(self._declaration._in, self._in)
        tie(self._declaration._out, self._out)

    def _prepare(self) -> None:
        if not self._children:
            raise TypeError(
                f"the ForwardDeclaration made at {self._declaration._made_at} was never resolved"
            )

    def _compile(self, program: Builder) -> Closure:
        target = program.later(self._children[0])

        def reference(run: Run, x: Any) -> Any:
            nesting = run.nesting = run.nesting + 1
            try:
                if nesting % _LOOK_EVERY or not is_deep():
                    return target[0](run, x)
                if nesting > run.recorder.runner.max_depth:
                    raise too_deep(run.recorder.runner.max_depth)
                return fork(lambda x: target[0](run, x), [x])[0]  # which goes on in a fresh stack
            except Exception as error:
                blame(error, self._children[0])
                raise
            finally:
                run.nesting = nesting - 1

        return reference

"""Finish a model's types, with what only running its functions can tell."""

from treefold._blocks.block import Block, walk
from treefold._blocks.inference import transaction
from treefold._blocks.types import VOID, ResultType


def settle_types(root: Block, input_type: ResultType) -> list[Block]:
    """Give every block both its types, and return them all."""
    blocks, kernels = list(walk(root)), {}  # type: ignore[var-annotated]
    with transaction():
        for block in blocks:
            block._prepare()
        if root.input_type != VOID:
            root.set_input_type(input_type)

        def unknown() -> list[Block]:
            return [block for block in blocks if not (block._in.type and block._out.type)]

        before = None
        while before != (before := len(unknown())):
            for block in blocks:
                block._resolve(kernels)
            for block in unknown() if before == len(unknown()) else ():
                block._assume()
        if missing := unknown():
            block = next((x for x in missing if not x._children), missing[0])
            side = "output" if block.input_type else "input"
            raise TypeError(
                f"the {side} type of {block._title()}, made at {block._made_at}, cannot be "
                "inferred. Declare it with set_input_type, set_output_type "
                "or the arguments of a ForwardDeclaration."
            )
    return blocks

"""Finish a model's types, with what only running its functions can tell."""

from collections.abc import Iterable

from treefold._blocks.compilable import Compilable, walk
from treefold._blocks.inference import transaction
from treefold._blocks.types import VOID, ResultType, TensorType


def settle_types(root: Compilable, input_type: ResultType) -> list[Compilable]:
    """Give every block both its types, and return them all."""
    blocks, batch_functions = list(walk(root)), {}  # type: ignore[var-annotated]
    with transaction():
        for block in blocks:
            block._prepare()
        if root.input_type != VOID:
            root.set_input_type(input_type)

        def unknown() -> list[Compilable]:
            return [block for block in blocks if not (block._in.type and block._out.type)]

        before = None
        while before != (before := len(unknown())):
            for block in blocks:
                block._resolve(batch_functions)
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


def metric_types(blocks: Iterable[Compilable]) -> dict[str, TensorType]:
    """The type of each metric, by sorted name."""
    found: dict[str, tuple[TensorType, Compilable]] = {}
    for block in blocks:
        if metric := block._metric():
            own = next(block.input_type.terminal_types())
            first, other = found.setdefault(metric[0], (own, block))
            if first != own:
                claims = "".join(f"\n  {x._in.claim(own)}" for x in (other, block))
                raise TypeError(f"one metric has two types:{claims}")
    return {name: found[name][0] for name in sorted(found)}

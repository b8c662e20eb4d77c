"""Spare a trace the nodes and calls that cost time and change nothing."""

from collections.abc import Sequence

import torch

from treefold._trace.nodes import Node, Ref, Refs
from treefold._trace.rules.views import run_reshape

_ALIAS = torch.ops.aten.alias.default


def skip_idle_views(nodes: Sequence[Node]) -> None:
    """Let nodes read past an alias, and a reshape past another, which may leave those unused."""
    aliased, reshaped = dict[int, Ref](), dict[int, Ref]()

    def source(x: object) -> object:
        if type(x) is Refs:
            return Refs(map(source, x))
        return aliased.get(x.place, x) if type(x) is Ref else x

    is_plain = len({node.grad for node in nodes}) == 1  # or a view may also detach
    for node in nodes if is_plain else ():
        node.args = tuple(map(source, node.args))
        if node.op is _ALIAS:
            aliased[node.results[0]] = node.args[0]
        elif node.run is run_reshape:
            base = reshaped[node.results[0]] = reshaped.get(node.args[0].place, node.args[0])
            node.args = base, *node.args[1:]


def with_bindings(nodes: Sequence[Node]) -> None:
    """Call operators on tensors alone by torch's own functions, which parse arguments faster."""
    for node in nodes:
        op = node.op
        if torch.Tag.pointwise in getattr(op, "tags", ()) and op.namespace == "aten":  # type: ignore[attr-defined]
            given = [str(x.type) for x in op._schema.arguments if not x.kwarg_only]  # type: ignore[attr-defined]
            function = getattr(torch._C._VariableFunctions, op.overloadpacket.__name__, None)  # type: ignore[attr-defined]
            if (
                function
                and set(given) == {"Tensor"}
                and type(node.args[0]) is Ref
                and not node.kwargs
            ):
                node.op = function

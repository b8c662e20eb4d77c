"""What treefold needs of ATen operators that torch keeps private: schemas, kernels and formulas."""

from functools import lru_cache
from typing import Any

import torch

from treefold._torch.calls import Args, Kwargs, Operator


def decomposed(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run torch's own formula for an operator in terms of others, or give `NotImplemented`."""
    formula = torch._decomp.decomposition_table.get(op)
    return formula(*args, **kwargs) if formula else NotImplemented


def generator_position(op: Operator) -> int | None:
    """Return the place of an operator's `generator` among its arguments, if it has one."""
    names = [x.name for x in op._schema.arguments]
    return names.index("generator") if "generator" in names else None


@lru_cache(maxsize=256)
def has_fixed_results(function: object) -> bool:
    """Tell whether a function is an operator whose schemas say how many tensors it gives."""
    op: Any = function
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        op = getattr(torch.ops.aten, getattr(function, "__name__", ""), None)
    schemas = [op._schema] if hasattr(op, "_schema") else getattr(op, "_schemas", {}).values()
    results = [x.type for schema in schemas for x in schema.returns]
    return bool(results) and not any(isinstance(x, torch.ListType) for x in results)


def run_cpu_kernel(op: Operator, args: Args, kwargs: Kwargs) -> object:
    """Run an operator's kernel directly, so that dispatch modes see only what it calls in turn."""
    return op.redispatch(torch._C.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

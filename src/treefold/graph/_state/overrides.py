"""Give operations the gradients that a script has registered, in place of their own."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from treefold.graph._core.convert import convert
from treefold.graph._core.tensor import OPERATORS, RUN, Operation, Tensor
from treefold.graph._runtime.code import Code
from treefold.graph._runtime.run import Run
from treefold.graph._state.foreign import Traced

Gradient = TypeVar("Gradient", bound=Callable[..., Any])
_registered: dict[str, Callable[..., Any]] = {"Identity": lambda op, gradient: gradient}


class RegisterGradient:
    """Decorates a function from `(op, gradient)` to a gradient or None for each of `op.inputs`.

    Args:
        op_type: The name by which `Graph.gradient_override_map` refers to it, in any graph.

    Raises:
        KeyError: If another function has this name.

    Examples:
        >>> _ = tf.RegisterGradient("Opposite")(lambda op, gradient: -gradient)
        >>> with sess.graph.gradient_override_map({"Identity": "Opposite"}):
        ...     y = tf.identity(x := tf.constant(3.0))
        >>> tf.gradients(y, x)[0].eval().tolist()
        -1.0
    """

    def __init__(self, op_type: str) -> None:
        self._name = op_type

    def __call__(self, function: Gradient) -> Gradient:
        if _registered.setdefault(self._name, function) is not function:
            raise KeyError(f"a gradient called {self._name!r} is registered already")
        return function


class _Overridden(Operation):
    """Passes a result on. A run without its gradient does not need what only that reads."""

    def __init__(self, y: Tensor, name: str) -> None:
        if name not in _registered:
            raise LookupError(f"no gradient called {name!r} is registered; use tf.RegisterGradient")
        inputs = [x for x in y.op._arguments if isinstance(x, Tensor)]

        self._reached: list[int] = []
        """The places among `inputs` of those that get a gradient."""

        def gradients(given: list[Tensor]) -> list[Tensor]:
            gradient, output, *xs = given
            op = SimpleNamespace(inputs=xs, outputs=[output], name=y.op.name, type=y.op._kind)
            found = _registered[name](op, gradient)
            found = found if isinstance(found, list | tuple) else [found]
            if len(found) < len(xs):
                raise ValueError(f"{name} must give {len(xs)} gradients, not {len(found)}")
            self._reached = [i for i, g in enumerate(found[: len(xs)], 1) if g is not None]
            return [convert(found[i - 1]) for i in self._reached]

        with y.graph._at(overrides={}):
            self._traced = Traced(gradients, [(x.dtype, x._dims) for x in (y, y, *inputs)])
        super().__init__("Overridden", None, None, [y, *inputs], [(y.dtype, y._dims)])
        self._for_gradient = self._traced.outside

    def _sources(self, output: Tensor) -> Sequence[Tensor]:
        return [self.inputs[i] for i in self._reached]

    def _emit(self, code: Code) -> None:
        value = code.argument(self.inputs[0])
        if self.outputs[0] in code.needed.differentiated:
            value = code.call(_Apply.apply, self, RUN, *self.inputs, *self._for_gradient)
        code.assign(self.outputs, value, many=False)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: _Overridden, run: Run, y: torch.Tensor, *others: Any) -> Any:
        ctx.op, ctx.run = op, run
        ctx.save_for_backward(y, *others)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        op, saved, count = ctx.op, ctx.saved_tensors, len(ctx.op.inputs)
        outside = dict(zip(op._for_gradient, saved[count:], strict=True))
        given = [x.item() if y._is_number else x for x, y in zip(saved, op.inputs, strict=False)]
        found = dict(zip(op._reached, op._traced(ctx.run, outside, gradient, *given), strict=True))
        wanted = enumerate(ctx.needs_input_grad[2:])
        return None, None, *[found.get(i) if on else None for i, on in wanted]


OPERATORS["override"] = lambda y, name: _Overridden(y, name).outputs[0]

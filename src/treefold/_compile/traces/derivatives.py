"""Write the backward pass of some statements, as more statements.

An area's gradient has the area's layout, so a view of one is the same view of the other. The
formulas follow torch's, so that infinity and NaN go where they do in a loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from treefold._compile.errors import Unfusable
from treefold._compile.traces.code import (
    Access,
    Area,
    Assign,
    Expression,
    Instruction,
    Multiply,
    Number,
    covers,
    learns,
    written,
)
from treefold._compile.traces.lazy import Code, Derivative, Lazy, pointwise
from treefold._compile.traces.products import multiply_into


def _zero_unless(condition: Lazy, x: Lazy) -> Lazy:
    return pointwise("where", condition, x, 0)


def _shared_at_ties(g: Lazy, a: Lazy, b: Lazy, loses: Lazy) -> Lazy:
    return pointwise("where", loses, 0, pointwise("where", a.eq(b), g / 2, g))


def _flat(g: Lazy, *_: object) -> Lazy:
    return g.code.full(g.shape, 0, g.dtype)


_Formula = Callable[..., Lazy] | None
DERIVATIVES: dict[str, Sequence[_Formula]] = {
    "clone": [lambda g, y, x: g],
    "add": [lambda g, y, a, b: g] * 2,
    "sub": [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    "mul": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "div": [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)],
    "neg": [lambda g, y, x: -g],
    "reciprocal": [lambda g, y, x: -g * (y * y)],
    "abs": [lambda g, y, x: g * x.sign()],
    "relu": [lambda g, y, x: pointwise("where", y <= 0, 0, g)],
    "where": [
        None,
        lambda g, y, c, a, b: _zero_unless(c, g),
        lambda g, y, c, a, b: pointwise("where", c, 0, g),
    ],
    "maximum": [
        lambda g, y, a, b: _shared_at_ties(g, a, b, a < b),
        lambda g, y, a, b: _shared_at_ties(g, a, b, a > b),
    ],
    "minimum": [
        lambda g, y, a, b: _shared_at_ties(g, a, b, a > b),
        lambda g, y, a, b: _shared_at_ties(g, a, b, a < b),
    ],
    "clamp_min": [
        lambda g, y, x, low: _zero_unless(x >= low, g),
        lambda g, y, x, low: _zero_unless(low > x, g),
    ],
    "clamp_max": [
        lambda g, y, x, high: _zero_unless(x <= high, g),
        lambda g, y, x, high: _zero_unless(high < x, g),
    ],
    "exp": [lambda g, y, x: g * y],
    "expm1": [lambda g, y, x: g * (y + 1)],
    "log": [lambda g, y, x: g / x],
    "log2": [lambda g, y, x: g / (x * math.log(2))],
    "log10": [lambda g, y, x: g / (x * math.log(10))],
    "log1p": [lambda g, y, x: g / (x + 1)],
    "sqrt": [lambda g, y, x: g / (2 * y)],
    "rsqrt": [lambda g, y, x: -0.5 * g * (y * y * y)],
    "sin": [lambda g, y, x: g * x.cos()],
    "cos": [lambda g, y, x: g * -x.sin()],
    "tanh": [lambda g, y, x: g * (1 - y * y)],
    "sigmoid": [lambda g, y, x: g * (1 - y) * y],
    "erf": [lambda g, y, x: 2 / math.sqrt(math.pi) * (-(x * x)).exp() * g],
    "pow": [lambda g, y, x, n: g * (n * x.pow(n - 1)), None],
    **{name: [_flat] for name in ("sign", "floor", "ceil", "round", "trunc")},
}
"""For each operand of an operator, its gradient from that of the result, the result and all."""


class Backward:
    """One backward pass through a code's tape. `gradients` has an area for each that gets one."""

    def __init__(self, code: Code) -> None:
        self._code, self.gradients = code, dict[Area, Area]()

    def run(self, tape: Sequence[Instruction | Derivative]) -> None:
        """Go back through some statements. Those that a `Derivative` speaks for are skipped."""
        code, before, replaced = self._code, self._code.tangents, set[Area | None]()
        for x in reversed(tape):
            out = x.out.access if isinstance(x, Derivative) else x.out
            if out.area in replaced or not (own := self.gradients.get(out.area)):  # type: ignore[arg-type]
                continue
            code.tangents, gradient = own.tangents, out._replace(area=own)
            if isinstance(x, Derivative):
                replaced.add(out.area)
                self.send(x.x, x.formula(Lazy(code, x.out.shape, gradient)))
            elif isinstance(x, Multiply):
                self._of_product(x, gradient)
            else:
                self._of_assignment(x, Lazy(code, x.shape, gradient))
        code.tangents = before

    def _of_assignment(self, x: Assign, gradient: Lazy) -> None:
        code, area = self._code, written(x)
        if learns(x.value) and x.combine not in ("", "put", "sum"):
            raise Unfusable(f"it has no derivative for {x.combine}")
        # Later statements may have added to the area, or the user written to a result.
        result = Lazy(code, x.shape, x.out) if area.writers == 1 and area.role == "own" else None
        self.send(Lazy(code, x.shape, x.value), gradient, result)
        if x.combine == "put":
            rest = Lazy(code, [area.size], Access(gradient.area, (1,))).copied().area
            view = Lazy(code, x.shape, x.out._replace(area=rest))
            view.assign(code.full(x.shape, 0, area.dtype), "put")
            self.gradients[area] = rest

    def send(self, x: Lazy, gradient: Lazy, result: Lazy | None = None) -> None:
        """Add a tensor's gradient to those of the areas that it reads. `result` is it, stored."""
        sums = dict[Access, Lazy]()
        self._through(x.value, gradient.expanded(x.shape), result, sums)
        for access, total in sums.items():
            view, is_first = self._gradient_of(access, x.shape)
            Lazy(self._code, x.shape, view).assign(total, "" if is_first else "sum")

    def _through(
        self, x: Expression | Number, gradient: Lazy, result: Lazy | None, sums: dict[Access, Lazy]
    ) -> None:
        if not learns(x):
            return
        if isinstance(x, Access):
            sums[x] = sums[x] + gradient if x in sums else gradient
            return
        term: Any = x
        code, shape = self._code, gradient.shape
        args = [Lazy(code, shape, y) if isinstance(y, Expression) else y for y in term.args]
        formulas = DERIVATIVES.get(term.name, [None] * len(args))
        result = Lazy(code, shape, term) if result is None else result
        for arg, formula in zip(term.args, formulas, strict=True):
            if learns(arg):
                if formula is None:
                    raise Unfusable(f"it has no derivative for {term.name}")
                self._through(arg, formula(gradient, result, *args), None, sums)

    def _gradient_of(self, x: Access, shape: Sequence[Any]) -> tuple[Access, bool]:
        """Return the same view of the area's gradient, and whether that is to be written whole."""
        code, area = self._code, x.area
        assert area is not None
        if area in self.gradients:
            return x._replace(area=self.gradients[area]), False
        own = self.gradients[area] = Area(area.dtype, area.size, area.role)
        if area.role in ("shared", "picked"):  # which many calls add to, so they start as zeros
            return x._replace(area=own), False
        if not (is_whole := covers(x, shape)):
            Lazy(code, [area.size], Access(own, (1,))).assign(code.full([], 0, area.dtype))
        return x._replace(area=own), is_whole

    def _of_product(self, x: Multiply, gradient: Access) -> None:
        code, (*stack, rows, depth, width) = self._code, x.shape
        g = Lazy(code, [*stack, rows, width], gradient)
        a, b = Lazy(code, [*stack, rows, depth], x.x), Lazy(code, [*stack, depth, width], x.y)
        for operand, left, right in (a, g, b.mT), (b, a.mT, g):
            if learns(operand.value):
                view, is_first = self._gradient_of(operand.access, operand.shape)
                multiply_into(
                    Lazy(code, operand.shape, view), left, right, "" if is_first else "sum"
                )

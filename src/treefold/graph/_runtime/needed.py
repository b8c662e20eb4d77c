"""Find what a run needs: only the operations that its fetches reach."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter

from treefold.graph._core.graph import Region
from treefold.graph._core.tensor import Operation, Tensor


class Derivative(Operation):
    """An operation that asks autograd about others, which must then be run with that in mind."""

    def _declare(self, needed: "Needed") -> None:
        raise NotImplementedError


class Needed:
    def __init__(
        self,
        targets: Sequence[Tensor | Operation],
        fed: Iterable[Tensor],
        whole: "Needed | None" = None,
    ) -> None:
        """If this is only a stage, `whole` tells what gradients the later ones take."""
        self.fed = set(fed)
        self.tensors: set[Tensor] = set()
        self.watched: set[Tensor] = set()
        """Those that a gradient is taken with respect to."""
        self.differentiated: set[Tensor] = set(whole.differentiated if whole else ())
        """Those that a gradient passes through. They are computed even if they are fed."""
        self.lookups: set[Operation] = set()
        """Those that sparse gradients are made of."""
        self._operations: set[Operation] = set()
        while targets:
            self._reach(targets)
            for operation in self._operations:
                if isinstance(operation, Derivative):
                    operation._declare(self)
            passed = self.differentiated & self.tensors
            targets = [y for x in passed for y in x.op._for_gradient if y not in self]
            if not whole:
                targets += (self.fed & self.differentiated) - self.tensors
        self.by_region: dict[Region | None, list[Operation]] = defaultdict(list)
        for operation in sorted(self._operations, key=attrgetter("_order")):
            self.by_region[operation._region].append(operation)

    def __contains__(self, tensor: Tensor) -> bool:
        """Whether the run has a value for it."""
        return tensor in self.tensors or tensor in self.fed

    def _reach(self, targets: Iterable[Tensor | Operation]) -> None:
        stack = list(targets)
        while stack:
            x = stack.pop()
            if isinstance(x, Operation):
                stack += x.outputs
                if x.outputs and self.fed.issuperset(x.outputs):
                    continue
                operation = x
            elif x in self.tensors or (x in self.fed and x not in self.differentiated):
                continue
            else:
                self.tensors.add(x)
                operation = x.op
                stack += operation._needs(x)
            if operation not in self._operations:
                self._operations.add(operation)
                stack += [*operation._needs(None), *operation._after]

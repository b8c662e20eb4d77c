"""What the executor needs of a compiler, which is a layer above it."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from treefold._plan.plan import Plan
from treefold._run.liveness import Liveness

Running = TypeVar("Running", contravariant=True)
Rule = TypeVar("Rule", bound=Callable[..., object])


class Backend(Protocol[Running]):
    """Runs a plan's steps in place of the executor, through compiled code where it has some."""

    def __call__(self, execution: Running) -> None:
        """Run all the steps of a plan. Those that it has no code for go to `execution.run`."""

    def kernel_for(self, rule: Rule) -> Rule:
        """Return the compiled kernel that replaces a rule for sizes that vary, or else the rule."""


class Compiled(Protocol):
    """Some steps that compiled code has run."""

    def follow(self, liveness: Liveness, plan: Plan) -> None:
        """Make their backward go by which calls are live."""

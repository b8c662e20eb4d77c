"""Follow which calls of compiled steps are live. Their programs say what depends on what."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch.autograd.graph import Node

from treefold._compile.stages import Stages
from treefold._plan.flow import is_differentiable
from treefold._plan.plan import Plan
from treefold._plan.step_values import StepValues, any_of, patterns
from treefold._ragged.arrays import Bools, owners
from treefold._run.liveness import Liveness


class FollowedWalk:
    """Steps that have just run. `stages` has an entry for each of their kinds with gradients."""

    def __init__(
        self, liveness: Liveness, plan: Plan, steps: range, stages: Mapping[int, Stages]
    ) -> None:
        self._passes, self._plan, self._steps, self._stages = liveness.passes, plan, steps, stages
        assert plan.table is not None
        step_types = plan.table.step_types[steps.start : steps.stop].tolist()
        taught, are_states, follows_rows = {}, {}, False
        self._passes_all = True  # whether each step sends a gradient to every argument
        for step_type in set(step_types):
            own, (_, arguments, results, *_) = stages.get(step_type), plan.step_types[step_type]
            taught[step_type] = [bool(own and own.teaches >> x & 1) for x in range(len(results))]
            are_states[step_type] = own.states if own else [False] * len(results)
            pairs = zip(results, taught[step_type], strict=True)
            follows_rows |= any(is_differentiable(x.type) and not y for x, y in pairs)
            for slot, x in enumerate(arguments):
                self._passes_all &= bool(own and own.reaches[slot]) or not is_differentiable(x.type)
        results = plan.results
        values = results.of_steps(steps.start, steps.stop)
        edges = results.edges[results.slots[steps.start] : results.slots[steps.stop] + 1]
        columns = owners(np.diff(edges))
        liveness.learns[values] = np.array([x for y in step_types for x in taught[y]], bool)[
            columns
        ]
        is_state = np.array([x for y in step_types for x in are_states[y]], bool)
        liveness.is_state[values] = is_state[columns]
        for step, step_type in zip(steps, step_types, strict=True) if follows_rows else ():
            if step_type in stages and not all(taught[step_type]):
                self._note_learning(self.values(step), stages[step_type], liveness.learns)

    @staticmethod
    def _note_learning(values: StepValues, stages: Stages, learns: Bools) -> None:
        for result, own in enumerate(values.results):
            slots = [slot for slot, bits in enumerate(stages.reaches) if bits >> result & 1]
            learns[own] |= values.made_from(result, slots, learns)

    def values(self, step: int) -> StepValues:
        return StepValues(self._plan, step, self._plan.steps[step])

    def mark_if_wholly_live(self) -> bool:
        """Mark all operands, and return True, if each result is live or read by these steps."""
        state, span = self._passes.get(), (self._steps.start, self._steps.stop)
        operands, results = self._plan.operands.of_steps(*span), self._plan.results.of_steps(*span)
        is_used = state.live | state.is_harmless
        is_used[operands] = True
        if is_whole := self._passes_all and bool(is_used[results].all()):
            state.live[operands] = True
        return is_whole

    def mark(self, values: StepValues, step_type: int) -> list[tuple[list[int], Bools]]:
        """Mark the operands of a step's live calls. Return the `patterns` of those calls."""
        live = self._passes.get().live
        calls = values.live_calls(live)
        for slot, bits in enumerate(self._stages[step_type].reaches):
            values.mark(live, slot, any_of(calls, [x for x in range(len(calls)) if bits >> x & 1]))
        return patterns(calls)

    def expect_none(self, weights: Sequence[Node]) -> None:
        self._passes.get().expect_none(weights)

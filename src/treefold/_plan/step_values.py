"""The values that one step of a plan reads and makes, and the call that each belongs to."""

import numpy as np

from treefold._ir.signature import Signature
from treefold._plan.plan import Plan, Step
from treefold._ragged.arrays import Bools, Ints, owners


class StepValues:
    """The operands and results of a step, slot by slot."""

    __slots__ = ("_indices", "_offsets", "_read", "_written", "operands", "results", "rows")

    def __init__(self, plan: Plan, place: int, step: Step) -> None:
        """Take those of `step`, which has the index `place` in the plan."""
        self.operands, self.results = plan.operands.by_slot(place), plan.results.by_slot(place)
        self.rows = step.calls.stop - step.calls.start
        step_type = plan.step_types[step.step_type]
        self._read, self._written = step_type.arguments, step_type.results
        self._indices, self._offsets = plan.indices, step.offsets

    @classmethod
    def alone(cls, signature: Signature, operands: list[Ints], results: list[Ints]) -> "StepValues":
        """Take those of a step that is in no plan, and has no lists. Data may be left out."""
        new = object.__new__(cls)
        new.rows, new.results = len(results[0]), results
        new._read, new._written = signature.arguments, signature.results
        new.operands = operands + [np.arange(0)] * (len(signature.arguments) - len(operands))
        return new

    def calls_of_list(self, index: int) -> Ints:
        """Return the call of each member of a list. For index -1, return each call once."""
        if index < 0:
            return np.arange(self.rows)
        return owners(np.diff(self._indices[self._offsets[index]]))

    def readers(self, slot: int) -> Ints:
        return self.calls_of_list(self._read[slot].list_index)

    def writers(self, result: int) -> Ints:
        return self.calls_of_list(self._written[result].list_index)

    def live_calls(self, live: Bools) -> Bools:
        """Return a matrix `[results, calls]` that tells which results of which calls are live."""
        found = np.zeros((len(self.results), self.rows), np.bool_)
        for result, values in enumerate(self.results):
            found[result, self.writers(result)[live[values]]] = True
        return found

    def mark(self, live: Bools, slot: int, calls: Bools) -> None:
        """Mark as live the operands that these calls have in this slot."""
        live[self.operands[slot][calls[self.readers(slot)]]] = True

    def made_from(self, result: int, slots: list[int], flags: Bools) -> Bools:
        """Tell for each value of a result whether its call has a flagged operand in `slots`."""
        calls = np.zeros(self.rows, np.bool_)
        for slot in slots:
            calls[self.readers(slot)[flags[self.operands[slot]]]] = True
        return calls[self.writers(result)]


def any_of(calls: Bools, results: list[int]) -> Bools:
    """Tell for each call whether any of `results` is live, given the matrix of `live_calls`."""
    found: Bools = np.logical_or.reduce(calls[results])
    return found


def patterns(calls: Bools) -> list[tuple[list[int], Bools]]:
    """Group the live calls by which results are live. Return each group's results and calls."""
    found = {tuple(x) for x in calls.T.tolist() if any(x)}
    return [
        (np.flatnonzero(x).tolist(), np.logical_and.reduce(np.equal(calls.T, x), 1))
        for x in sorted(found)
    ]

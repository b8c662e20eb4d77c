"""Add up the weights' gradients over a segment, from what its backward kernels return."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from treefold._run.weights import Lookups, Products


class Term(NamedTuple):
    """Part of a weight's gradient.

    Each step gives two factors for a product, a gradient and its ids for a lookup, and one tensor
    for a sum.
    """

    weight: int
    kind: Literal["product", "lookup", "sum"]
    transposed: bool = False
    options: Any = None


class Totals:
    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms
        self._notes = list(map(_empty_notes, terms))

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Take what a step gives for each term, in order."""
        given = iter(tensors)
        for place, (term, notes) in enumerate(zip(self.terms, self._notes, strict=True)):
            first = next(given)
            if term.kind == "sum":
                self._notes[place] = first.clone() if notes is None else notes.add_(first)
            else:
                notes.note(next(given), first)

    def results(self) -> list[Tensor]:
        found = []
        for term, notes in zip(self.terms, self._notes, strict=True):
            total = notes if term.kind == "sum" else notes.gradients()[0]
            found.append(total.t() if term.transposed else total)
        return found


def _empty_notes(term: Term) -> Any:
    if term.kind == "lookup":
        return Lookups(*term.options)
    return Products(bias=False) if term.kind == "product" else None


def by_weight(totals: Iterable[Totals], weights: int) -> list[Tensor | None]:
    parts = [pair for x in totals for pair in zip(x.terms, x.results(), strict=True)]
    sums: list[Tensor | None] = [None] * weights
    # Torch adds a sparse tensor to a dense one, but not the other way round.
    for term, part in sorted(parts, key=lambda pair: pair[1].is_sparse):
        before = sums[term.weight]
        sums[term.weight] = part if before is None else before + part
    return sums

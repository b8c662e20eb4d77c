"""Put a graph's nodes together into a `Trace`, with a prelude if the code reads values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from treefold._ir.reason import Cause, Reason
from treefold._ir.structure import Structure
from treefold._ragged.forecast import Forecast
from treefold._torch.symbols import Symbol
from treefold._trace.carried import Carried
from treefold._trace.cost import Stretches
from treefold._trace.dispatch import singly
from treefold._trace.graph import Graph, Untraceable
from treefold._trace.nodes import SHARED, Node, places_in
from treefold._trace.prelude import leading_to, with_frees
from treefold._trace.rules.attention import fuse_attention
from treefold._trace.rules.messages import fuse_messages
from treefold._trace.rules.recurrent import drop_unused_states
from treefold._trace.simplify import skip_idle_views, with_bindings
from treefold._trace.trace import Prelude, Trace


def with_nodes(trace: Trace, nodes: list[Node]) -> Trace:
    """Return a copy of a trace that runs these nodes."""
    new = _running(trace, nodes, may_part=not trace.differentiates)
    new.carried = Carried(nodes, trace, partial(_running, trace, may_part=False))
    return new


def _running(trace: Trace, nodes: list[Node], may_part: bool) -> Trace:
    run_nodes = Stretches(nodes, may_part).run
    return replace(trace, nodes=nodes, run_nodes=run_nodes, carried=None, forecast=Forecast())


class Assembly:
    """Takes what it needs of a graph while that is open. `finish` may then come later.

    `wanted` are the sizes and numbers of the results. The arguments have `sizes` axes in all.
    """

    def __init__(
        self, graph: Graph, outputs: list[int], wanted: Sequence[Symbol | float], sizes: int
    ) -> None:
        self._graph, self._sizes, read = graph, sizes, list(graph.reads)
        ends = [*outputs, *read]
        skip_idle_views([] if graph.differentiates else graph.nodes)
        fuse_attention(leading_to(ends, graph.nodes, raising=True), ends, graph.device)
        fuse_messages(leading_to(ends, graph.nodes, raising=True), ends, graph)
        self._nodes = leading_to(ends, graph.nodes, raising=True)
        drop_unused_states(self._nodes, ends)
        early = leading_to(read, self._nodes)
        self._decisions = self._decided(early, outputs)
        self._reads = [(x.trace, type(x.symbol.node.hint), x.line) for x in graph.reads.values()]
        if any(node.is_random for node in early):
            raise Untraceable(
                "reads a value that depends on a draw", Cause.READ, self._reads[-1][2]
            )
        if not outputs and (late := [x for x in self._nodes if x not in early]):  # it is never run
            raise Untraceable(f"returns no tensor, but calls {late[-1].name}, which may fail")
        unused = sum(graph.ranks[x] for x in self._decisions)
        graph.symbols.add_unused(sizes, unused)
        graph.kinds[sizes:sizes] = [int] * unused
        self._trace = graph.trace(outputs, wanted)

    def _decided(self, early: Sequence[Node], outputs: Sequence[int]) -> list[int]:
        """Find the masks and indices that a prelude makes of computed floats, and others need."""
        inexact = self._graph.inexact
        deciding = [x for x in early if not inexact.isdisjoint(places_in(x.args))]
        places = [place for x in deciding for place in x.results if place not in inexact]
        late = leading_to(outputs, self._nodes, places, raising=True)
        used = {*outputs, *(place for node in late for place in places_in(node.args))}
        return [place for place in places if place in used]

    def finish(
        self, results: Structure, overwrites: tuple[int, ...], groups: tuple[int, ...]
    ) -> Trace:
        """Try the nodes that have no rule, which needs autograd, and return the trace."""
        for work in self._graph.later:
            work()
        with_bindings(self._nodes)
        found = replace(self._trace, results=results, overwrites=overwrites, groups=groups)
        found.singly = [
            Reason(Cause.NO_RULE, f"calls {node.name}, which has no batched form,", node.line)
            for node in self._nodes
            if node.run is singly and node.depends != SHARED
        ]
        found.prelude = self._prelude(found) if self._reads else None
        nodes = leading_to(found.outputs, self._nodes, self._decisions, raising=True)
        nodes = list(map(self._sparing_decisions, nodes))
        return with_nodes(found, with_frees(nodes, found.outputs))

    def _sparing_decisions(self, node: Node) -> Node:
        """Keep a node that runs again, for another result or its error, from replacing one."""
        spare = len(self._graph.constants)
        if set(node.results).isdisjoint(self._decisions):
            return node
        self._graph.constants.append(None)
        return replace(node, results=[spare if x in self._decisions else x for x in node.results])

    def _prelude(self, whole: Trace) -> Prelude:
        """Give each node to the first read that needs it, or else to the end."""
        parts, left = list[list[Node]](), self._nodes
        for trace, _, _ in self._reads:
            parts.append(leading_to(trace.outputs, left))
            left = [node for node in left if node not in parts[-1]]
        traces, kinds, lines = zip(*self._reads, strict=True)
        kept = [*whole.outputs, *self._decisions, *(x.outputs[0] for x in traces)]
        nodes = iter(with_frees([node for part in (*parts, left) for node in part], kept))
        reads = [
            with_nodes(x, [*islice(nodes, len(y))]) for x, y in zip(traces, parts, strict=True)
        ]
        reason = Reason(Cause.READ, "reads a value", lines[0])
        rest = with_nodes(whole, list(nodes))
        early = [node for part in parts for node in part]
        needs = {place for node in early for place in places_in(node.args)}
        needs.update(x.outputs[0] for x in traces)
        work = sum(node.work for node in early)
        return Prelude(
            reads, kinds, rest, self._decisions, self._sizes, reason, frozenset(needs), work
        )

"""Ways to run three stock layers of PyTorch Geometric on graphs of 10 to 60 nodes.

Every way uses the same modules.
"""

import random
from collections.abc import Callable
from typing import Any

import torch
from harness import Batch
from peers_race import STAR, Row, floor, gradient, with_and_without_dnn
from torch import Tensor, nn

import treefold as td

WIDTH, CONVS = 64, ("gcn", "gin", "gat", "gps")


def make_conv(kind: str) -> nn.Module:
    from torch_geometric.nn import GATConv, GCNConv, GINConv, GPSConv

    return {
        "gcn": lambda: GCNConv(WIDTH, WIDTH),
        "gin": lambda: GINConv(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        ),
        "gat": lambda: GATConv(WIDTH, WIDTH // 4, heads=4),
        "gps": lambda: GPSConv(WIDTH, GINConv(nn.Linear(WIDTH, WIDTH)), heads=4, norm=None),
    }[kind]()


class Classifier(nn.Module):
    """This classifies one graph, or several that `owners` tells apart."""

    def __init__(self, kind: str) -> None:
        from torch_geometric.nn import global_mean_pool

        super().__init__()
        self.convs = nn.ModuleList(make_conv(kind) for _ in range(3))
        self.head, self.pool = nn.Linear(WIDTH, 2), global_mean_pool
        self.attends = kind == "gps"

    def forward(
        self, x: Tensor, edges: Tensor, owners: Tensor | None = None, count: int | None = None
    ) -> Tensor:
        for conv in self.convs:
            x = (conv(x, edges, owners) if self.attends else conv(x, edges)).relu()
        return self.head(x.mean(0) if owners is None else self.pool(x, owners, count))


def draw_graph() -> Any:
    from torch_geometric.data import Data

    nodes = random.randint(10, 60)
    return Data(torch.randn(nodes, WIDTH), torch.randint(nodes, (2, 3 * nodes)))


def rows(kind: str, train: bool, compiled: bool) -> dict[str, Row]:
    from torch_geometric import data

    net, collate = Classifier(kind), data.Batch.from_data_list

    def step(forward: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        return (lambda x: gradient(net, [forward(x).square().sum()])) if train else forward

    def classify(graph: data.Data) -> Tensor:
        return net(graph.x, graph.edge_index)

    def collated(name: str, module: nn.Module) -> dict[str, Row]:
        run = step(lambda batch: module(batch.x, batch.edge_index, batch.batch, batch.num_graphs))
        return {
            name: Row(lambda graphs: run(collate(graphs))),
            f"{name}, collated ahead": Row(run, collate),
        }

    def node_counts(graphs: Batch) -> list[int]:
        return [sum(len(graph.x) for graph in graphs)]

    weights = [weight for weight in net.convs.parameters() if weight.ndim == 2]
    return {
        "loop": Row(step(lambda graphs: torch.stack(list(map(classify, graphs))))),
        **collated("PyG Batch", net),
        **(collated("PyG compiled", torch.compile(net, dynamic=True)) if compiled else {}),
        **with_and_without_dnn(STAR, step(td.autobatch(classify))),
        "floor, oneDNN": Row(floor(weights, "oneDNN", train), node_counts),
    }

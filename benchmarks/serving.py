"""Load the example service with clients that each wait for an answer before they ask again.

The other contender is the same service with a plain loop, which takes one request at a time. Each
has a process, and they take turns. The requests are functions of the standard library.
"""

import argparse
import ast
import asyncio
import gc
import json
import multiprocessing
import socket
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import cycle
from pathlib import Path
from typing import Any

import harness
import torch
import uvicorn
from torch import Tensor

import treefold as td

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import service
import syntax_trees


@torch.no_grad()
def in_plain_torch(namer: Any, tree: Any) -> Tensor:
    """`Namer` as it would be written without treefold, with a node's children in one product."""
    cell, table, nodes = namer.cell, next(namer.embed.parameters()), []

    def encode(node: Any) -> tuple[Tensor, Tensor]:
        x = table[namer.numbers.get(node.word, 0), None]
        gates, kept = cell.input_gates(x), None
        if node.children:
            hs, cs = map(torch.cat, zip(*map(encode, node.children), strict=True))
            gates = gates + cell.sum_gates(hs.sum(0, keepdim=True))
            kept = ((cell.input_forget(x) + cell.child_forget(hs)).sigmoid() * cs).sum(0)
        i, o, u = gates.chunk(3, 1)
        c = i.sigmoid() * u.tanh() if kept is None else i.sigmoid() * u.tanh() + kept
        nodes.append(o.sigmoid() * c.tanh())
        return nodes[-1], c

    root, states = encode(tree)[0][0], torch.cat(nodes)
    return namer.classify(torch.cat([root, (states @ namer.query(root)).softmax(0) @ states]))


def run_service(listener: socket.socket, is_batched: bool, width: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    words = [x.__name__ for x in vars(ast).values() if isinstance(x, type)]
    namer = syntax_trees.Namer(words, width)
    namer.eval()

    async def at_once(tree: Any) -> Tensor:
        return in_plain_torch(namer, tree)

    app = service.make_app(td.autobatch(namer).serve() if is_batched else at_once)
    gc.freeze()  # as the example does
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def sources() -> list[bytes]:
    modules = [ast.parse(x.read_bytes()) for x in syntax_trees.library_files()[:80]]
    functions = [x for y in modules for x in ast.walk(y) if isinstance(x, ast.FunctionDef)]
    sizes = [len(syntax_trees.words_of(syntax_trees.convert(x, ""))) for x in functions]
    pairs = zip(functions, sizes, strict=True)
    return [ast.unparse(x).encode() for x, size in pairs if 20 <= size <= syntax_trees.LARGEST]


async def client(address: Any, bodies: Iterator[bytes], seconds: float) -> list[tuple[float, Any]]:
    """Each request's latency and answer. A library's client would be slower than the service."""
    (reader, writer), found = await asyncio.open_connection(*address), []
    stop = time.perf_counter() + seconds
    with closing(writer):
        while not found or time.perf_counter() < stop:
            start, body = time.perf_counter(), next(bodies)
            head = b"POST /score HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % len(body)
            writer.write(head + body)
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"the service says {answer!r}")
            found.append((time.perf_counter() - start, json.loads(answer)))
    return found


async def load(address: Any, bodies: list[bytes], clients: int, seconds: float) -> Any:
    """Requests per second, and each request's latency and answer."""
    requests, start = cycle(bodies), time.perf_counter()
    parts = await asyncio.gather(*[client(address, requests, seconds) for _ in range(clients)])
    found = [x for part in parts for x in part]
    return len(found) / (time.perf_counter() - start), *zip(*found, strict=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of each turn (default: 2)")
    parser.add_argument("--width", type=int, default=64, help="of the model (default: 64)")
    options, bodies, addresses = parser.parse_args(argv), sources(), {}
    seconds = options.seconds
    for name in ("loop", "serve"):
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen(256)
        addresses[name], args = listener.getsockname(), (listener, name == "serve", options.width)
        multiprocessing.get_context("spawn").Process(
            None, run_service, args=args, daemon=True
        ).start()
    answers = [asyncio.run(load(x, bodies, 64, 0))[2] for x in addresses.values()]
    torch.testing.assert_close(*answers, atol=1e-5, rtol=1e-4)
    asyncio.run(load(addresses["serve"], bodies, 64, harness.SETTLING))
    rows = [["", "requests/s", "/ loop", "median ms", "99th percentile"]]
    for clients in (1, 8, 64):
        turns = [
            {name: asyncio.run(load(x, bodies, clients, seconds)) for name, x in addresses.items()}
            for _ in range(3)
        ]
        rates = {name: [turn[name][0] for turn in turns] for name in addresses}
        for name in addresses:
            cuts = statistics.quantiles([1e3 * x for y in turns for x in y[name][1]], n=100)
            rate = (
                f"{statistics.median(rates[name]):.0f}",
                f"{harness.ratio(rates, name, 'loop'):.2f}x",
            )
            rows.append([f"{clients} clients, {name}", *rate, f"{cuts[49]:.1f}", f"{cuts[98]:.1f}"])
    print(harness.table(rows))


if __name__ == "__main__":
    main()

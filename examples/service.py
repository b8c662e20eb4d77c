"""A web service that scores Python functions by their syntax trees, and batches its requests.

It first trains the model of `syntax_trees.py`, and needs the extra `service`. Then try:
curl localhost:8000/score --data-binary 'def f(self): return self.size'
"""

import ast
import gc
import queue
from collections.abc import Awaitable, Callable, Sequence

import uvicorn
from common import start
from fastapi import FastAPI, HTTPException, Request
from syntax_trees import VERBS, Node, convert, train
from torch import Tensor

MAX_BYTES = 20_000


def parse(source: bytes) -> Node:
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            return convert(node, hidden=node.name)
    raise SyntaxError("it defines no function")


def make_app(score: Callable[[Node], Awaitable[Tensor]]) -> FastAPI:
    app = FastAPI()

    @app.post("/score")
    async def probabilities(request: Request) -> dict[str, float]:
        """For the function in the request's body, how likely each verb is to start its name."""
        source = b""
        async for chunk in request.stream():
            if len(source := source + chunk) > MAX_BYTES:
                raise HTTPException(413, f"the source is longer than {MAX_BYTES:,} bytes")
        try:
            logits = await score(parse(source))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise HTTPException(422, f"the source cannot be scored: {error}") from None
        except queue.Full as error:
            raise HTTPException(503, str(error)) from None
        return dict(zip(VERBS, logits.softmax(0).tolist(), strict=True))

    return app


def main(argv: Sequence[str] | None = None) -> None:
    args = start(__doc__, argv, epochs=(3, "of training"), port=(8000, "to listen on"))
    with train(args.epochs, args.seed).eval().serve() as server:
        # Requests that wait for their batch live long enough to set off full collections, and each
        # of those would otherwise walk all of torch's own objects.
        gc.freeze()
        uvicorn.run(make_app(server), port=args.port)


if __name__ == "__main__":
    main()

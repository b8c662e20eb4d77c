"""Predict what an order costs from its JSON, in which fields may be missing, null or repeated.

The block has the shape of the record, so nothing is flattened or padded first. Compiled, it is an
ordinary nn.Module that takes a list of dicts. The orders are made up, and look like this:

    {"customer": {"tier": "gold", "address": {"kilometres": 310}}, "coupon": null,
     "items": [{"product": "lamp", "quantity": 2, "extras": ["engraving"]}, ...]}
"""

import random
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from common import fit, start
from torch import nn

import treefold as td

BATCH_SIZE = 64
HELD_OUT = 1000
PRODUCTS = {"pen": 2, "mug": 6, "book": 11, "lamp": 24, "chair": 40}
EXTRAS = {"wrapping": 1, "engraving": 5, "warranty": 8}
TIERS = {"basic": 1, "silver": 0.9, "gold": 0.75}
UNIT = 100  # the model predicts hundreds, which are of a size that suits its initial weights

Json = dict[str, Any]


def generate(rng: random.Random) -> Json:
    order: Json = {"customer": {"tier": rng.choice([*TIERS])}, "items": []}
    if rng.random() < 0.7:  # the others collect their goods
        order["customer"]["address"] = {"kilometres": rng.randrange(1000)}
    if rng.random() < 0.6:
        order["coupon"] = rng.choice([None, {"percent": rng.randrange(5, 50)}])
    for _ in range(rng.randint(1, 6)):
        item = {"product": rng.choice([*PRODUCTS]), "quantity": rng.randint(1, 4)}
        if extras := rng.sample([*EXTRAS], rng.randint(0, 2)):
            item["extras"] = extras
        order["items"].append(item)
    return order


def cost(order: Json) -> float:
    """The rule that the model has to find."""
    goods = sum(
        item["quantity"]
        * (PRODUCTS[item["product"]] + sum(map(EXTRAS.get, item.get("extras", []))))
        for item in order["items"]
    )
    customer, coupon = order["customer"], order.get("coupon")
    goods *= TIERS[customer["tier"]] * (1 - coupon["percent"] / 100 if coupon else 1)
    return goods + (10 + customer["address"]["kilometres"] / 25 if "address" in customer else 0)


def record(width: int, **fields: td.Block) -> td.Block:
    """A vector for a JSON object. td.Record would refuse a missing key; here it reads as null."""
    filled = td.InputTransform(lambda x: {key: x.get(key) for key in fields})
    return filled >> td.Record(fields) >> td.Concat() >> td.FC(width)


def number(typical: float) -> td.Block:
    return td.InputTransform(lambda x: x / typical) >> td.Scalar()


def estimator(width: int = 64) -> nn.Module:
    # Optional gives zeros for null, and Sum gives zeros for an empty list.
    extras = td.Optional(td.Map(td.OneHotFromList([*EXTRAS])) >> td.Sum())
    item = record(width, product=td.OneHotFromList([*PRODUCTS]), quantity=number(2), extras=extras)
    address = record(8, kilometres=number(500))
    order = record(
        width,
        customer=record(16, tier=td.OneHotFromList([*TIERS]), address=td.Optional(address)),
        coupon=td.Optional(record(8, percent=number(25))),
        items=td.Map(item) >> td.Sum(),
    )
    return td.Compiler.create(order >> nn.Linear(width, 1))


def main(argv: Sequence[str] | None = None) -> None:
    args = start(__doc__, argv, steps=(1000, "batches to train on"))
    rng = random.Random(args.seed)
    held_out = [generate(rng) for _ in range(HELD_OUT)]
    truth = torch.tensor([[cost(order)] for order in held_out])
    quantity = torch.tensor([[sum(x["quantity"] for x in y["items"]), 1.0] for y in held_out])
    line = quantity @ torch.linalg.lstsq(quantity, truth).solution
    print(f"{HELD_OUT:,} orders held out, which cost {truth.mean():.0f} on average")
    print(f"a line through the total quantity: mean error {F.l1_loss(line, truth):.2f}", flush=True)

    model = estimator()

    def loss(batch: list[Json]) -> torch.Tensor:
        return F.mse_loss(model(batch), torch.tensor([[cost(x) / UNIT] for x in batch]))

    batches = ([generate(rng) for _ in range(BATCH_SIZE)] for _ in range(args.steps))
    for step in fit(model, loss, batches, args.steps, rate=0.01, report_every=250):
        with torch.no_grad():
            error = F.l1_loss(model(held_out) * UNIT, truth)
        print(f"step {step}: held-out mean error {error:.2f}", flush=True)


if __name__ == "__main__":
    main()

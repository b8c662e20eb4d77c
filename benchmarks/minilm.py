"""Time a pretrained MiniLM that is called on one sentence at a time, against one padded batch.

The sentences are the treebank's, in the order of its file. Each is embedded as the mean of its
tokens' states. Dropout is off, so that every contender can be checked against the loop.
"""

import argparse
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import harness
import torch
from harness import Batch, Contender
from sst import positive
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import treefold as td

NAME, WARM_UP = "sentence-transformers/all-MiniLM-L6-v2", 2


class Embedder(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor) -> Tensor:
        return self.encoder(input_ids=ids[None]).last_hidden_state[0].mean(0)

    def padded(self, batch: Batch) -> Tensor:
        ids, lengths = pad_sequence(list(batch), True), torch.tensor(list(map(len, batch)))
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / lengths[:, None]


def contenders(model: Embedder) -> dict[str, Contender]:
    ways = {
        "loop": lambda batch: torch.stack(list(map(model, batch))),
        "padded": model.padded,
        "traced": td.autobatch(td.traced(model)),
        "unmarked": td.autobatch(model),
    }
    return {
        name: harness.torch_contender(
            model, lambda x, run=run: run(x).sin().sum(), slow=name == "loop"
        )
        for name, run in ways.items()
    }


def main(argv: Sequence[str] | None = None) -> None:
    from transformers import AutoModel, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", required=True, help="as for sst.py")
    parser.add_argument("--batch-size", type=positive, default=64, help="(default: 64)")
    parser.add_argument("--steps", type=positive, default=6, help="(default: 6)")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)
    size, turns = options.batch_size, options.steps + WARM_UP
    trees = (options.data / "train.txt").read_text("utf-8-sig").splitlines()[: size * turns]
    texts = [" ".join(re.findall(r"([^() ]+)\)", tree)) for tree in trees]
    ids = list(map(torch.tensor, AutoTokenizer.from_pretrained(NAME)(texts).input_ids))
    batches = [ids[i * size : (i + 1) * size] for i in range(turns)]
    model = Embedder(AutoModel.from_pretrained(NAME)).eval()
    for name, weight in model.named_parameters():  # its gradient is zero but for rounding
        weight.requires_grad_(not name.endswith("key.bias"))
    training = contenders(model)
    harness.check_agreement(training, "loop", batches[0][:16], tolerance=1e-3)
    inference = {name: harness.inference(x) for name, x in training.items()}
    for title, own in {"Training": training, "Inference": inference}.items():
        times = harness.take_turns(own, batches, WARM_UP, time.thread_time)
        print(f"\n{title}\n{harness.time_table(times, 'padded')}")


if __name__ == "__main__":
    main()

"""Continue prompts with GPT-2. The loop is written for one prompt, and a stream batches them.

Each prompt has its own cache and stops at the end of its sentence, and the next prompt then takes
its place. It needs the extra `transformers`, and downloads about 350 MB the first time.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import treefold as td

NAME = "distilbert/distilgpt2"
PROMPTS = ["The old bridge", "When the rain stopped, we", "A tree is a graph that", "She said"]


class Writer(nn.Module):
    def __init__(self, name: str = NAME) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.lm = AutoModelForCausalLM.from_pretrained(name)
        self.stops = {self.tokenizer.eos_token_id, *(self.tokenizer.encode(x)[0] for x in ".!?\n")}

    def step(self, ids: Tensor, cache: DynamicCache) -> Tensor:
        """Return the likeliest next token, and add these tokens' keys and values to the cache."""
        states = self.lm.transformer(ids[None], cache).last_hidden_state
        return self.lm.lm_head(states[0, -1]).argmax()

    def forward(self, prompt: Sequence[int], limit: int = 64) -> list[int]:
        ids, cache, written = torch.tensor(prompt), DynamicCache(), []
        while len(written) < limit and not (written and written[-1] in self.stops):
            written.append(self.step(ids, cache).item())
            ids = torch.tensor(written[-1:])
        return written


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="(default: a few)")
    prompts = parser.parse_args(argv).prompts
    if not all(prompts):
        parser.error("a prompt is empty")
    writer = Writer().eval()
    stream = td.autobatch(writer).stream(map(writer.tokenizer.encode, prompts), max_examples=32)
    for prompt, written in zip(prompts, stream, strict=True):
        print(prompt + writer.tokenizer.decode(written).rstrip())


if __name__ == "__main__":
    main()

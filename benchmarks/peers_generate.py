"""Ways to generate greedily in float32, from token ids to token ids.

Each prompt stops at a full stop, at a newline, or after a given number of new tokens.
"""

import copy
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from peers_race import PRODUCTS, STAR, Row, floor, optional, with_and_without_dnn
from torch import nn

import treefold as td

Tokens = list[int]
CTRANSLATE2_TYPES = "float32", "int8"


class Generation:
    """This holds a language model and its settings, and has a method for each way to run them."""

    def __init__(self, name: str, limit: int, is_long: bool = False) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.name, self.limit = name, limit
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.pad = self.tokenizer.eos_token_id
        marks = "" if is_long else ".\n"
        self.stops = [self.pad, *(self.tokenizer.encode(mark)[0] for mark in marks)]
        self.settings = {
            "max_new_tokens": limit,
            "do_sample": False,
            "eos_token_id": self.stops,
            "pad_token_id": self.pad,
        }
        self.lengths: dict[int, list[int]] = {}  # of what `padded` wrote, by the batch's id

    def prompts(self, sentences: Sequence[str]) -> list[Tokens]:
        """Give the first half of each sentence."""
        return [ids[: max(2, len(ids) // 2)] for ids in self.tokenizer(sentences)["input_ids"]]

    def trim(self, tokens: Tokens) -> Tokens:
        return tokens[: next((i + 1 for i, x in enumerate(tokens) if x in self.stops), None)]

    def padded(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        longest = max(map(len, prompts))
        ids = torch.tensor([[self.pad] * (longest - len(x)) + x for x in prompts])
        mask = torch.tensor([[0] * (longest - len(x)) + [1] * len(x) for x in prompts])
        whole = self.model.generate(ids, attention_mask=mask, **self.settings)
        written = [self.trim(row) for row in whole[:, longest:].tolist()]
        self.lengths[id(prompts)] = list(map(len, written))
        return written

    def wrapped(self) -> td.Autobatch:
        """Wrap the model's own `generate`, called on one prompt."""
        model, settings = self.model, self.settings

        def generate(prompt: Tokens) -> Tokens:
            ids = torch.tensor([prompt])
            whole = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
            return whole[0, len(prompt) :].tolist()

        return td.autobatch(generate, stack=False)

    def own_loop(self) -> td.Autobatch:
        """Wrap a hand-written decoder with a traced step, whose cache is plain tensors."""
        from transformers import DynamicCache

        model, stops, limit = self.model, self.stops, self.limit

        @td.traced
        def step(ids, cache):
            past = DynamicCache(cache)
            states = model.base_model(ids[None], past_key_values=past).last_hidden_state
            token = model.lm_head(states[0, -1]).argmax()
            return token, tuple((layer.keys, layer.values) for layer in past.layers)

        def generate(prompt: Tokens) -> Tokens:
            ids, cache, written = torch.tensor(prompt), None, []
            while len(written) < limit and not (written and written[-1] in stops):
                token, cache = step(ids, cache)
                written.append(token.item())
                ids = torch.tensor(written[-1:])
            return written

        return td.autobatch(generate, stack=False)

    def continuous(self) -> Row:
        """Make the row for the continuous batching of transformers."""
        from transformers import ContinuousBatchingConfig, GenerationConfig

        model, config = copy.deepcopy(self.model), GenerationConfig(**self.settings)
        sizes = ContinuousBatchingConfig(page_size=32, num_blocks=128, max_batch_tokens=512)

        def run(prompts: Sequence[Tokens]) -> list[Tokens]:
            outputs = model.generate_batch(prompts, config, sizes, warmup=False).values()
            written = {tuple(x.prompt_ids): self.trim(x.generated_tokens) for x in outputs}
            return [written[tuple(prompt)] for prompt in prompts]

        return Row(run)

    def ctranslate2(self) -> list[Row]:
        import ctranslate2

        def row(folder: str, compute_type: str) -> Row:
            engine = ctranslate2.Generator(
                folder,
                compute_type=compute_type,
                inter_threads=1,
                intra_threads=torch.get_num_threads(),
            )

            def run(prompts: Sequence[Tokens]) -> list[Tokens]:
                outputs = engine.generate_batch(
                    [self.tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts],
                    max_length=self.limit,
                    end_token=self.stops,
                    return_end_token=True,
                    include_prompt_in_result=False,
                )
                return [output.sequences_ids[0] for output in outputs]

            return Row(run)

        with tempfile.TemporaryDirectory() as scratch:
            folder = str(Path(scratch) / "model")
            ctranslate2.converters.TransformersConverter(self.name).convert(folder)
            return [row(folder, compute_type) for compute_type in CTRANSLATE2_TYPES]

    def floor(self, library: str) -> Row:
        """Make the row that only multiplies, for the prompts that are unfinished at each step."""
        from transformers import Conv1D

        layers = [x for x in self.model.base_model.modules() if isinstance(x, nn.Linear | Conv1D)]
        weights = [x.weight if isinstance(x, nn.Linear) else x.weight.T for x in layers]
        body = floor(weights, library, train=False)
        head = floor([self.model.lm_head.weight], library, train=False)

        def count_rows(prompts: Sequence[Tokens]) -> tuple[int, list[int]]:
            if id(prompts) not in self.lengths:
                self.padded(prompts)
            lengths = self.lengths[id(prompts)]
            unfinished = [sum(n > step for n in lengths) for step in range(max(lengths))]
            return sum(map(len, prompts)), unfinished

        def run(counts: tuple[int, list[int]]) -> None:
            prompt_tokens, unfinished = counts
            body([prompt_tokens, *unfinished[1:]])
            head(unfinished)

        return Row(run, count_rows)

    def rows(self, only: str) -> dict[str, Row]:
        return {
            "generate, padded": Row(self.padded),
            **optional(only, ["generate_batch"], lambda: [self.continuous()]),
            **optional(only, [f"CTranslate2, {x}" for x in CTRANSLATE2_TYPES], self.ctranslate2),
            **with_and_without_dnn(STAR, self.wrapped()),
            **with_and_without_dnn("treefold, own loop, traced", self.own_loop()),
            **{f"floor, {library}": self.floor(library) for library in PRODUCTS},
        }

    def summary(self) -> str:
        if not (lengths := [n for batch in self.lengths.values() for n in batch]):
            return ""
        return f"new tokens for a prompt: mean {statistics.mean(lengths):.1f}, most {max(lengths)}"

"""Time pretrained models, called as their own docs call them, against the loop.

Each gets only `td.autobatch(f, stack=False)`, and runs on one thread on fresh inputs. The inputs
are synthetic, and the model's processor or tokenizer prepares them outside the timing. Every
turn's results must match the loop's. "first batch" is treefold's time less the loop's. The first
run downloads about 1.2 GB of weights from Hugging Face.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from functools import partial

import against_loop
import harness
import numpy as np
import torch
from against_loop import Mode, Outcome, Program, Speed
from harness import positive

RATE, NEW_TOKENS, TOLERANCE = 16_000, 8, 1e-3
SUBJECTS = "the teacher", "my old neighbour", "a child", "the woman from the next village"
VERBS = "found", "has painted", "did not want", "is looking for", "sold"
OBJECTS = "a house", "the red car", "some books about music", "a very small boat on the river"


def draw_sentence() -> str:
    """Draw a sentence of one to three clauses."""
    clauses = [
        " ".join(map(random.choice, (SUBJECTS, VERBS, OBJECTS)))
        for _ in range(random.randint(1, 3))
    ]
    return ", and ".join(clauses).capitalize() + "."


def draw_sound() -> np.ndarray:
    """Draw one to three seconds of a noisy tone."""
    seconds = torch.arange(random.randint(RATE, 3 * RATE)) / RATE
    tone = torch.sin(2 * torch.pi * random.uniform(100, 400) * seconds)
    return (0.3 * tone + 0.05 * torch.randn_like(tone)).numpy()


def draw_image() -> np.ndarray:
    size = random.randint(160, 288), random.randint(160, 288), 3
    return torch.randint(256, size, dtype=torch.uint8).numpy()


def batches_of(draw: Callable[[], object]) -> Callable[[int], list[list[object]]]:
    return lambda count: [[draw() for _ in range(count)]]


def whisper() -> Program:
    """Transcribe sounds of different lengths, which Whisper's processor pads to 30 seconds."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(name := "openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained(name)

    def run(inputs):
        return model.generate(inputs.input_features, max_new_tokens=NEW_TOKENS)

    draw = batches_of(lambda: processor(draw_sound(), sampling_rate=RATE, return_tensors="pt"))
    return Program(run, draw, model, Mode.INFERS)


def wav2vec2() -> Program:
    """Find the logits for sounds of different lengths."""
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    processor = Wav2Vec2Processor.from_pretrained(name := "facebook/wav2vec2-base-960h")
    model = Wav2Vec2ForCTC.from_pretrained(name)
    draw = batches_of(lambda: processor(draw_sound(), sampling_rate=RATE, return_tensors="pt"))
    return Program(lambda inputs: model(**inputs).logits, draw, model, Mode.INFERS)


def resnet(resize: bool) -> Program:
    """Classify images at their own sizes, or resized to 224 by 224."""
    from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

    processor = ConvNextImageProcessorPil.from_pretrained(name := "microsoft/resnet-50")
    model = ResNetForImageClassification.from_pretrained(name)
    draw = batches_of(lambda: processor(draw_image(), do_resize=resize, return_tensors="pt"))
    return Program(lambda inputs: model(**inputs).logits, draw, model, Mode.INFERS)


def t5() -> Program:
    """Start to translate sentences of different lengths."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name := "google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained(name)

    def run(inputs):
        return model.generate(**inputs, max_new_tokens=NEW_TOKENS)

    def draw():
        return tokenizer(f"translate English to German: {draw_sentence()}", return_tensors="pt")

    return Program(run, batches_of(draw), model, Mode.INFERS)


def lora() -> Program:
    """Run forward and backward through distilgpt2 with a LoRA adapter, without dropout."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
    # A fresh adapter has one factor of zero, so half of the gradients would be zero in any case.
    config = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True, init_lora_weights=False
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config).eval()

    def run(inputs):
        return model(**inputs, labels=inputs["input_ids"]).loss

    draw = batches_of(lambda: tokenizer(draw_sentence(), return_tensors="pt"))
    return Program(run, draw, model, Mode.TRAINS, lambda losses: torch.stack(losses).mean())


MODELS: dict[str, Callable[[], Program]] = {
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "resnet_mixed": partial(resnet, resize=False),
    "resnet_one_size": partial(resnet, resize=True),
    "t5": t5,
    "lora": lora,
}


def require_agreement(expected: Outcome, actual: Outcome) -> None:
    """Raise unless tokens are equal, and numbers are close relative to their tensor's largest."""
    for wanted, found in zip(expected, actual, strict=True):
        for want, got in zip(wanted, found, strict=True):
            rounds = want is not None and want.is_floating_point()
            slack = TOLERANCE * float(want.abs().max()) if rounds else 0
            try:
                torch.testing.assert_close(got, want, rtol=0, atol=slack)
            except AssertionError as error:
                raise harness.Disagreement(str(error)) from None


def measure(name: str, size: int, turns: int) -> Speed:
    random.seed(0)
    torch.manual_seed(0)
    found = against_loop.speed(program := MODELS[name](), size, 1, turns)
    outcomes = against_loop.outcomes(program, program.batches(size, 1))
    require_agreement(outcomes["loop"][0], outcomes["treefold"][0])
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)")
    add("--batch-size", type=positive, default=8, help="(default: 8)")
    add("--turns", type=positive, default=2, help="timed after the first (default: 2)")
    options = parser.parse_args(argv)
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    harness.require("transformers")
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    rows = [against_loop.HEADER]
    for name in options.names or MODELS:
        rows.append([name, *measure(name, options.batch_size, options.turns).cells()])
    print(harness.table(rows))


if __name__ == "__main__":
    main()

"""Ways to turn sentences into unit vectors with MiniLM, the tokenizer included.

Every way works in batches of 32. One that sorts by length does so over the whole turn.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from peers_race import (
    PRODUCTS,
    STAR,
    Row,
    chunks,
    dnn_linear,
    floor,
    gradient,
    optional,
    with_and_without_dnn,
)
from torch import Tensor, nn

import treefold as td

MINILM, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 32

Forward = Callable[[Tensor, Tensor], Tensor]  # from ids and a mask to the tokens' states
Encode = Callable[[list[Tensor]], Tensor]  # from each sentence's ids to its vector


def pool(states: Tensor, mask: Tensor) -> Tensor:
    return F.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def as_the_model_card(model: nn.Module, inputs: Mapping[str, Tensor]) -> Tensor:
    """Embed the tokenizer's output for one sentence, with the model card's call and pooling."""
    states = model(**inputs)[0]
    mask = inputs["attention_mask"].unsqueeze(-1).expand(states.size()).float()
    mean = torch.sum(states * mask, 1) / torch.clamp(mask.sum(1), min=1e-9)
    return F.normalize(mean, p=2, dim=1)[0]


def forward_of(model: nn.Module) -> Forward:
    return lambda ids, mask: model(input_ids=ids, attention_mask=mask).last_hidden_state


def padded(forward: Forward) -> Encode:
    def encode(sentences: list[Tensor]) -> Tensor:
        ids = nn.utils.rnn.pad_sequence(sentences, batch_first=True)
        return pool(forward(ids, (ids != 0).long()), ids != 0)

    return encode


def nested(model: nn.Module, sentences: list[Tensor]) -> Tensor:
    """Encode with nested tensors. BertModel does not take them, so its layers are written out."""
    lengths = [len(ids) for ids in sentences]
    x = model.embeddings(
        torch.cat(sentences)[None],
        position_ids=torch.cat([torch.arange(length) for length in lengths])[None],
        token_type_ids=torch.zeros(1, sum(lengths), dtype=torch.long),
    )[0]
    x = torch.nested.nested_tensor_from_jagged(
        x, torch.tensor([0, *lengths]).cumsum(0), min_seqlen=min(lengths), max_seqlen=max(lengths)
    )
    for layer in model.encoder.layer:
        attention = layer.attention.self
        projections = attention.query, attention.key, attention.value
        heads = [project(x).unflatten(-1, (12, 32)).transpose(1, 2) for project in projections]
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = layer.attention.output(mixed, x)
        x = layer.output(layer.intermediate(x), x)
    return F.normalize(torch.stack([states.mean(0) for states in x.values().split(lengths)]))


def sentence_transformers() -> Row:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(MINILM, device="cpu")
    return Row(partial(model.encode, batch_size=BATCH, convert_to_tensor=True))


def onnx_runtime() -> Forward:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def forward(ids: Tensor, mask: Tensor) -> Tensor:
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        return torch.from_numpy(session.run(None, {key: x.numpy() for key, x in feed.items()})[0])

    return forward


def with_onednn(model: nn.Module) -> Forward:
    """Give a copy of the model the library that treefold multiplies with."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.forward = partial(dnn_linear, weight=module.weight, bias=module.bias)
    return forward_of(model)


def rows(train: bool, compiled: bool, only: str) -> dict[str, Row]:
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model = AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()
    forward = forward_of(model)

    def finish(batches: Iterable[Tensor]) -> Tensor:
        if train:
            return gradient(model, (vectors[:, :8].sum() for vectors in batches))
        return torch.cat(list(batches))

    def from_ids(encode: Encode, texts: Sequence[str], sort: bool = False) -> Tensor:
        ids = tokenizer(texts)["input_ids"]
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]) if sort else 0)
        found = finish(encode([torch.tensor(ids[i]) for i in x]) for x in chunks(order, BATCH))
        return found if train else found[torch.tensor(order).argsort()]

    def in_sorted_batches(forward: Forward) -> Row:
        return Row(partial(from_ids, padded(forward), sort=True))

    def embed_inputs(inputs: Mapping[str, Tensor]) -> Tensor:
        return as_the_model_card(model, inputs)

    def embed_ids(ids: Tensor) -> Tensor:
        mask = torch.ones(1, len(ids), dtype=torch.long)
        return pool(forward(ids[None], mask), mask)[0]

    wrapped = td.autobatch(embed_inputs)

    def tokenized_singly(texts: Sequence[str]) -> Tensor:
        inputs = [tokenizer(text, return_tensors="pt") for text in texts]
        return finish(map(wrapped, chunks(inputs, BATCH)))

    def token_counts(texts: Sequence[str]) -> list[int]:
        return [sum(map(len, batch)) for batch in chunks(tokenizer(texts)["input_ids"], BATCH)]

    found = {
        "padded, as they come": Row(partial(from_ids, padded(forward))),
        "padded, sorted": in_sorted_batches(forward),
        "nested (jagged)": Row(partial(from_ids, partial(nested, model))),
    }
    if compiled:
        fast = torch.compile(model, dynamic=True)
        found["padded, sorted, compiled"] = in_sorted_batches(forward_of(fast))
    if not train:
        peers = {
            "sentence-transformers": lambda: [sentence_transformers()],
            "ONNX Runtime, sorted": lambda: [in_sorted_batches(onnx_runtime())],
            "padded, sorted, oneDNN": lambda: [in_sorted_batches(with_onednn(model))],
        }
        for name, make in peers.items():
            found |= optional(only, [name], make)
    found |= with_and_without_dnn(STAR, tokenized_singly)
    found |= with_and_without_dnn(
        "treefold, one tokenizer call", partial(from_ids, td.autobatch(embed_ids))
    )
    weights = [x.weight for x in model.encoder.modules() if isinstance(x, nn.Linear)]
    for library in PRODUCTS:
        found[f"floor, {library}"] = Row(floor(weights, library, train), token_counts)
    return found

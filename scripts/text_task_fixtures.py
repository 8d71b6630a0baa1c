#!/usr/bin/env python3
"""Writes tiny vocabularies and checkpoints for tests/text, with the answers that peers give.

Needs torch, transformers 5 and sentence-transformers 6.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import text_peers
import torch
from safetensors.torch import save_file
from text_fixtures import FOLDER, SETTINGS, Json, write
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, PreTrainedTokenizerBase

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] ada bob live ##s in london zoe zoë Zoë Zoe Ada , . 東 ##京 京"
PIECES = {"vocab.txt": "\n".join(WORDS.split()) + "\n"}
# Ġ is a space, and Ã« the bytes of ë.
MERGES = ["a d", "ad a", "Ġ ada", "Ã «", "Ġ b", "Ġ Z"]
BYTES = ["<s>", "<pad>", "</s>", "<unk>", *"ĠÃ«AZadbo,e", *(own.replace(" ", "") for own in MERGES)]
PAIRS = {
    "vocab.json": {token: number for number, token in enumerate([*BYTES, "<mask>"])},
    "merges.txt": "\n".join(["#version: 0.2", *MERGES]) + "\n",
}
PIECE_TEXTS = [("Ada lives, Zoë 東京 x [MASK] <new>", None), ("ada bob lives", "in london, zoe.")]
PIECE_TEXTS += [("ada, bob.", "bob, ada."), ("ada, bob, ada lives", "zoe")]
BYTE_TEXTS = [("ada Zoë,  bob <mask> ada<|endoftext|>", None), ("bob ada", " Zoe, ada")]

CONFIG = {
    "model_type": "bert",
    "vocab_size": len(WORDS.split()),
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 24,
}
LABELS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))}
TEXTS = ["Bob", "Ada lives in London.", "Zoë, adas bobs 東京 x lives"]
LONG = "ada lives in london, bob lives in zoe. " * 3
QUERY = "bob lives in"


@contextmanager
def folder_of(files: Json) -> Iterator[str]:
    with TemporaryDirectory() as folder:
        for name, contents in files.items():
            path = Path(folder) / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(contents if isinstance(contents, str) else json.dumps(contents))
        yield folder


def tokenizer_row(tokenizer: PreTrainedTokenizerBase, first: str, second: str | None) -> Json:
    found = tokenizer(first, second, return_offsets_mapping=True, return_token_type_ids=True)
    offsets = [
        None if part is None else [len(str([first, second][part])[:at].encode()) for at in ends]
        for part, ends in zip(found.sequence_ids(), found.offset_mapping, strict=True)
    ]
    cut = [tokenizer.encode(first, second, truncation=True, max_length=n) for n in range(6, 11)]
    decoded = tokenizer.decode(found.input_ids, skip_special_tokens=True)
    tokens = {"ids": found.input_ids, "types": found.token_type_ids, "offsets": offsets}
    return {"first": first, "second": second} | tokens | {"truncated": cut, "decoded": decoded}


def vocabulary_cases() -> Iterator[Json]:
    def case(name: str, model_type: str, settings: Json, files: Json) -> Json:
        files = files | {"config.json": {"model_type": model_type}, SETTINGS: settings}
        with folder_of(files) as folder:
            tokenizer = AutoTokenizer.from_pretrained(folder)
        texts = PIECE_TEXTS if model_type in ("bert", "distilbert") else BYTE_TEXTS
        rows = [tokenizer_row(tokenizer, *text) for text in texts]
        return {"name": name, "files": files, "rows": rows}

    def whole(model_type: str, files: Json) -> Json:
        with folder_of(files | {"config.json": {"model_type": model_type}}) as folder:
            saved = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
        return {"tokenizer.json": json.loads(saved)}

    cased = {"do_lower_case": False}
    spaced = {"add_prefix_space": True}
    added = {"added_tokens.json": {"<new>": len(WORDS.split())}}
    mask = {"mask_token": {"__type": "AddedToken", "content": "<mask>", "lstrip": True}}
    yield case("bert", "bert", {}, PIECES)
    yield case("cased, with an added token", "bert", cased, PIECES | added)
    yield case("cased, without accents", "distilbert", cased | {"strip_accents": True}, PIECES)
    yield case("accents", "bert", {"strip_accents": False, "tokenize_chinese_chars": False}, PIECES)
    yield case("cut on the left", "bert", {"truncation_side": "left", "cls_token": "."}, PIECES)
    yield case("cased over tokenizer.json", "bert", cased, whole("bert", PIECES))
    yield case("gpt2", "gpt2", {}, PAIRS)
    yield case("gpt2 with a start", "gpt2", spaced | {"add_bos_token": True}, PAIRS)
    yield case("roberta", "roberta", {}, PAIRS)
    yield case("roberta with a space", "roberta", spaced | mask, PAIRS)
    yield case("a space over tokenizer.json", "roberta", spaced, whole("roberta", PAIRS))


def write_weights(labels: int) -> str:
    """A sequence classifier's, which also serve for a tagger and for an embedder."""
    torch.manual_seed(labels)
    model = BertForSequenceClassification(BertConfig(**CONFIG, num_labels=labels))
    # With large words and small layers, the tokens of one text get different labels.
    tensors = model.state_dict()
    for key, own in tensors.items():
        own += torch.randn_like(own) * (1.0 if "word" in key or key == "classifier.weight" else 0.2)
    name = f"{labels}_labels.safetensors"
    save_file(tensors, FOLDER / name, {"format": "pt"})
    return name


def modules(*classes: str) -> Json:
    def entry(number: int, name: str) -> Json:
        path = f"{number}_{name}" if number else ""
        kind = f"sentence_transformers.models.{name}"
        return {"idx": number, "name": str(number), "path": path, "type": kind}

    return {"modules.json": [entry(*own) for own in enumerate(["Transformer", *classes])]}


def task_cases() -> Iterator[Json]:
    five, one = write_weights(5), write_weights(1)

    def case(name: str, files: Json, arguments: list[str], peer: Callable[[str], object]) -> Json:
        weights = one if files["config.json"].get("num_labels") == 1 else five
        files = PIECES | {SETTINGS: {"model_max_length": 24}} | files
        with folder_of(files) as folder:
            shutil.copy(FOLDER / weights, Path(folder) / "model.safetensors")
            answer = peer(folder)
        command = {"arguments": [arguments[0], ".", *arguments[1:]], "answer": answer}
        return {"name": name, "weights": weights, "files": files} | command

    def config(head: str, settings: Json) -> Json:
        return {"config.json": CONFIG | {"architectures": [f"Bert{head}"]} | settings}

    def embedding(name: str, files: Json, **prompt: str) -> Json:
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in prompt.items()]
        texts = [*TEXTS, LONG]
        arguments = ["embed", "--truncate", *flags, *texts]
        files = config("Model", {}) | files
        return case(name, files, arguments, lambda own: text_peers.embed(own, texts, **prompt))

    def pooling(settings: Json, *others: str) -> Json:
        own = {"1_Pooling/config.json": {"word_embedding_dimension": 8} | settings}
        return modules("Pooling", *others) | own

    def general(**settings: object) -> Json:
        return {"config_sentence_transformers.json": settings}

    short = {"sentence_bert_config.json": {"max_seq_length": 12}}
    lowered = {"sentence_bert_config.json": {"do_lower_case": True}}
    lowered[SETTINGS] = {"do_lower_case": False}
    prompts = {"query": "bob, ", "document": "in "}
    every = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    yield embedding("no modules", {}, prompt="ada ")
    yield embedding("mean, normalised", pooling({"pooling_mode": "mean"}, "Normalize") | short)
    yield embedding("older flags, in lower case", pooling(flags) | lowered | general(truncate_dim=12))
    yield embedding(
        "first token, with a default prompt",
        pooling({"pooling_mode": "cls"}) | general(prompts=prompts, default_prompt_name="document"),
    )
    yield embedding(
        "every pooling, without the prompt",
        pooling({"pooling_mode": every, "include_prompt": False}) | general(prompts=prompts),
        prompt_name="query",
    )

    def labelling(name: str, settings: Json, texts: list[str], *flags: str) -> Json:
        files = config("ForSequenceClassification", settings)
        arguments = ["classify", *flags, *texts]
        return case(name, files, arguments, lambda own: text_peers.classify(own, texts))

    def ranking(name: str, settings: Json, files: Json) -> Json:
        files = files | config("ForSequenceClassification", {"num_labels": 1} | settings)
        arguments = ["classify", "--query", QUERY, *TEXTS]
        return case(name, files, arguments, lambda own: text_peers.rerank(own, QUERY, TEXTS))

    pairs = [f"{QUERY}\t{LONG}", "ada\tbob"]
    identity = "torch.nn.modules.linear.Identity"
    yield labelling("softmax", LABELS, TEXTS)
    yield labelling("pairs, cut", LABELS, pairs, "--pairs", "--truncate")
    yield labelling("sigmoids", LABELS | {"problem_type": "multi_label_classification"}, TEXTS)
    yield labelling("regression", {"num_labels": 1, "problem_type": "regression"}, TEXTS)
    yield ranking("one label", {}, {})
    yield ranking("early cross-encoder", {"sbert_ce_default_activation_function": identity}, {})
    yield ranking("cross-encoder", {"sentence_transformers": {"activation_fn": identity}}, {})
    saved = modules() | general(model_type="CrossEncoder", activation_fn=identity)
    saved["sentence_bert_config.json"] = {"transformer_task": "sequence-classification"}
    yield ranking("cross-encoder with modules", {}, saved)

    def tagging(name: str, group: str) -> Json:
        files = config("ForTokenClassification", LABELS)
        arguments = ["tag", "--group", group, *TEXTS]
        return case(name, files, arguments, lambda own: text_peers.tag(own, TEXTS, group))

    yield tagging("entities of words", "words")
    yield tagging("entities of tokens", "tokens")
    yield tagging("tokens", "none")


if __name__ == "__main__":
    write("vocabularies.jsonl", list(vocabulary_cases()))
    write("tasks.jsonl", list(task_cases()))

#!/usr/bin/env python3
"""Checks that Gradloom's answers to texts are those of transformers and sentence-transformers.

usage: scripts/real_classifiers.py GRADLOOM [MODEL...] [OPTION...]
Each MODEL is a part of the name of one below. Without any, all are checked.
Needs torch, transformers and sentence-transformers, and the Hugging Face hub.
"""

import json
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import takewhile

import text_peers
from transformers import AutoTokenizer

# A command, its arguments after the model, and the peer's answer.
Check = tuple[str, list[str], object]

QUERY = "How long is the Danube?"
# Of several lengths, so that some are padded.
TEXTS = [
    "The Danube runs for 2,850 km, from the Black Forest to Romania.",
    "Ada Lovelace lived in London.",
    "Zoë Saldaña didn't LOVE Reykjavík's café, said Wojciechowski of Siemens.",
]
# Only the tokenizers get these.
ODD_TEXTS = ["", "  two  spaces\tand\na line ", "東京タワー 🦀 ﬁne①", "[MASK] <mask> a</s>b [SEP]"]
# The tolerance of the tests on tiny checkpoints.
TOLERANCE = 1e-4


def tokens(model: str) -> Iterator[Check]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = TEXTS + ODD_TEXTS
    yield "tokenize", texts, tokenizer(texts).input_ids
    yield "tokenize", ["--query", QUERY, *texts], tokenizer([QUERY] * len(texts), texts).input_ids


def embeddings(model: str) -> Iterator[Check]:
    yield "embed", TEXTS, text_peers.embed(model, TEXTS)


def cut_embeddings(model: str) -> Iterator[Check]:
    yield from embeddings(model)
    long = [" ".join(TEXTS * 6)]
    yield "embed", ["--truncate", *long], text_peers.embed(model, long)


def labels(model: str) -> Iterator[Check]:
    yield "classify", TEXTS, text_peers.classify(model, TEXTS)


def relevance(model: str) -> Iterator[Check]:
    yield "classify", ["--query", QUERY, *TEXTS], text_peers.rerank(model, QUERY, TEXTS)


def entities(model: str) -> Iterator[Check]:
    for group in text_peers.STRATEGIES:
        yield "tag", [f"--group={group}", *TEXTS], text_peers.tag(model, TEXTS, group)


MODELS: dict[str, Callable[[str], Iterator[Check]]] = {
    "dslim/bert-base-NER": entities,
    "cross-encoder/ms-marco-MiniLM-L6-v2": relevance,
    "sentence-transformers/all-MiniLM-L6-v2": cut_embeddings,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": labels,
    "FacebookAI/xlm-roberta-base": embeddings,
}


def difference(got: object, wanted: object) -> float:
    """The largest between their numbers, or infinity if anything else differs."""
    if isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
        return max(difference(got[key], wanted[key]) for key in wanted)
    if isinstance(got, list) and isinstance(wanted, list) and len(got) == len(wanted):
        return max(map(difference, got, wanted), default=0.0)
    if isinstance(got, float) and isinstance(wanted, float):
        return math.inf if math.isnan(wanted) else abs(got - wanted)
    return 0.0 if got == wanted else math.inf


def agrees(model: str, check: Check, options: list[str]) -> bool:
    command, arguments, wanted = check
    title = " ".join([model, command, *(own for own in arguments if own.startswith("--"))])
    line = [sys.argv[1], command, model, *arguments, "--json", *options]
    result = subprocess.run(line, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        print(f"{title}: failed")
        return False
    got = json.loads(result.stdout)
    error = difference(got, wanted)
    print(f"{title}: differs by at most {error:.1e}")
    if error == math.inf:
        print(f"  gives {got}\n  not {wanted}")
    return error <= TOLERANCE


def main() -> None:
    parts = list(takewhile(lambda argument: not argument.startswith("-"), sys.argv[2:]))
    models = [model for model in MODELS if not parts or any(part in model for part in parts)]
    if len(sys.argv) < 2 or not models:
        sys.exit(__doc__)
    options = sys.argv[2 + len(parts) :]
    checks = ((model, own) for model in models for own in [*tokens(model), *MODELS[model](model)])
    verdicts = [agrees(model, check, options) for model, check in checks]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()

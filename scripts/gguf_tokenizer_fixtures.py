#!/usr/bin/env python3
"""Writes tiny vocabularies as GGUF metadata, with the ids that llama.cpp makes of some texts.

usage: scripts/gguf_tokenizer_fixtures.py LLAMA_TOKENIZE
Needs gguf and tokenizers, and llama.cpp's program `llama-tokenize`.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gguf import GGUFValueType, GGUFWriter, TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

Json = dict[str, Any]

FIXTURE = Path(__file__).parent.parent / "tests/text/fixtures/gguf.json"
KEY = "tokenizer.ggml."
TEXTS = [
    "",
    " the cat's hat, I'LL say; they're O'Reilly's",
    "1234567 + 3.14159 = x2 ²³",
    "a  b   c     d \t\n\n  e \r\n\r\nf   ",
    "fn camelCase(HTTPServer)://\n/ {}!?\n\n",
    "Zürich aÉb ÉCOLE 東京タワー 🦀🦀",
    "<s>the<|im_end|> \n hat<think>cat</s> <unk> a",
    "wholeword wholeword !\x04! aaaaa",
]
# Releases of llama.cpp differ on these for tekken.
MARKS = "cafe\u0301s नमस्ते"
SPLITTINGS = ["gpt-2", "smollm", "dbrx", "qwen2", "qwen35", "llama-bpe", "tekken"]
WHOLE = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
# llama.cpp makes a control token of the first, by its text.
WHOLE |= {"<|im_end|>": TokenType.NORMAL, "<think>": TokenType.USER_DEFINED}
WHOLE |= {"<|endoftext|>": TokenType.CONTROL, "<stop>": TokenType.CONTROL}


def trained(splitting: pre_tokenizers.PreTokenizer, alphabet: list[str]) -> Json:
    """Its merges cross the borders of words, so that a wrong border changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitting
    options = {"initial_alphabet": alphabet, "max_token_length": 5, "show_progress": False}
    texts = [re.sub("<.*?>|[🦀\x04]", "", text) for text in [*TEXTS, MARKS]]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(**options))
    return dict(json.loads(tokenizer.to_str())["model"])


def vocabulary(model: str, types: dict[str, TokenType]) -> Json:
    tokens = {KEY + "tokens": list(types), KEY + "token_type": [int(own) for own in types.values()]}
    return {KEY + "model": model} | tokens


def byte_level() -> Json:
    splitting = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # As in SmolLM, byte 4 has no token.
    model = trained(splitting, [own for own in splitting.alphabet() if own != "Ą"])
    # No merge makes the last.
    tokens = dict.fromkeys([*model["vocab"], "Ġwholeword"], TokenType.NORMAL)
    merges = {KEY + "merges": [" ".join(pair) for pair in model["merges"]]}
    ends = {KEY + "bos_token_id": 1, KEY + "eos_token_id": len(WHOLE) - 1}
    return vocabulary("gpt2", WHOLE | tokens) | merges | ends


def sentencepiece() -> Json:
    pieces = [*trained(pre_tokenizers.Metaspace(split=False), [])["vocab"], "▁▁▁", "aa", "aaa"]
    types = WHOLE | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    types |= dict.fromkeys(pieces, TokenType.NORMAL)
    # Many are equal, as those of Llama's runs of spaces are.
    scores = [-float(number % 7) for number in range(len(types))]
    return vocabulary("llama", types) | {KEY + "scores": scores}


def write_gguf(path: str, metadata: Json) -> None:
    writer = GGUFWriter(path, "llama")
    for key, value in metadata.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def case(shared: Json, metadata: Json, texts: list[str]) -> Json:
    with TemporaryDirectory() as folder:
        write_gguf(f"{folder}/model.gguf", shared | metadata)
        command = [sys.argv[1], "-m", f"{folder}/model.gguf", "--ids", "--stdin", "--no-escape"]
        runs = [subprocess.run(command, input=text.encode(), capture_output=True, check=True) for text in texts]
    stops = sorted(map(int, re.findall(rb"EOG token += (\d+)", runs[0].stderr)))
    answers = {"texts": texts, "ids": [json.loads(run.stdout) for run in runs], "stop_tokens": stops}
    return {"model": shared[KEY + "model"], "metadata": metadata} | answers


def main() -> None:
    gpt2, llama = byte_level(), sentencepiece()
    cases = [case(gpt2, {KEY + "pre": name}, TEXTS if name == "tekken" else [*TEXTS, MARKS]) for name in SPLITTINGS]
    settings: list[Json] = [
        {},
        {KEY + "add_space_prefix": False, KEY + "eot_token_id": len(WHOLE) - 1},
        {KEY + "add_bos_token": False, "general.name": "Phi-3 mini"},
    ]
    cases += [case(llama, metadata, TEXTS) for metadata in settings]
    fixture = {"vocabularies": {"gpt2": gpt2, "llama": llama}, "cases": cases}
    text = json.dumps(fixture, ensure_ascii=False, separators=(",", ":"))
    FIXTURE.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main()

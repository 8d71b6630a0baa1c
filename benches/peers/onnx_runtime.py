#!/usr/bin/env python3
"""Races ONNX Runtime on the CPU, on an int8 encoder and a voice from the Hugging Face hub.

usage: onnx_runtime.py TIMER, where TIMER is what `cargo bench --bench onnx --no-run` builds.
Needs huggingface_hub, numpy and onnxruntime.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

Inputs = dict[str, Any]

RUNS = 31
# The two sides take turns, and each keeps its best median, so that a noisy moment hurts neither.
ROUNDS = 3


def tokens(count: int) -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 30000, (1, count))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def phonemes(count: int) -> Inputs:
    ids = np.zeros((1, count), np.int64)
    ids[0, ::2] = np.resize([20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 10], (count + 1) // 2)
    without_noise = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([count]), "scales": without_noise}


MODELS: list[tuple[str, str, Callable[[int], Inputs], list[int]]] = [
    ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", tokens, [128, 23]),
    ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", phonemes, [31, 75]),
]


def peer(model: str, inputs: Inputs) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    session = onnxruntime.InferenceSession(model, options)
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        session.run(None, inputs)
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    for repository, name, make, lengths in MODELS:
        model = hf_hub_download(repository, name)
        with tempfile.TemporaryDirectory() as scratch:
            files = [Path(scratch, f"{length}.npz") for length in lengths]
            for file, length in zip(files, lengths, strict=True):
                np.savez(file, **make(length))
            rounds = []
            for _ in range(ROUNDS):
                own = np.loadtxt(subprocess.check_output([sys.argv[1], model, *files], text=True).splitlines())
                rounds.append(np.column_stack([own, [peer(model, make(length)) for length in lengths]]))
        for length, (first, ours, theirs) in zip(lengths, np.min(rounds, axis=0), strict=True):
            print(
                f"{repository} at {length}: {ours:.1f} ms against {theirs:.1f}, or {ours / theirs:.2f} times; "
                f"its first run took {first - ours:.0f} ms more"
            )


if __name__ == "__main__":
    main()

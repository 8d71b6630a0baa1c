#!/usr/bin/env python3
"""Measures the first result of a row or a model, with empty caches and with warm ones, and the peak memory of an idle
NVIDIA GPU.

Other options come after the subject and go to `gradloom bench`, as in `startup.py model.onnx --train`.
"""

import argparse
import json
import os
import subprocess
import tempfile


def measure(gradloom: str, arguments: list[str], caches: str) -> str:
    watching = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
    # The first holds Gradloom's cache, and the second the driver's own.
    environment = {**os.environ, "XDG_CACHE_HOME": caches, "__GL_SHADER_DISK_CACHE_PATH": caches}
    with subprocess.Popen(watching, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            [row] = json.loads(subprocess.check_output([gradloom, "bench", "--json", *arguments], env=environment))
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split()))
    return (
        f"first result {row['first_ms'] / 1e3:.2f} s, then {row['median_ms']:.2f} ms; "
        f"{peak / 1024:.2f} GiB in use, {row['planned_bytes'] / 2**30:.2f} GiB planned"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", nargs="?", default="gpt2_train_8x512", help="a row of `gradloom bench`, or a model")
    parser.add_argument("--gradloom", default="target/release/gradloom", help="the binary to run")
    own, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as caches:
        for state in ["empty", "warm"]:
            print(f"{state} caches: {measure(own.gradloom, [own.subject, *options], caches)}", flush=True)


if __name__ == "__main__":
    main()

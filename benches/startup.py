#!/usr/bin/env python3
"""Measures the first run of a row with empty caches and with warm ones, and the peak memory of an idle NVIDIA GPU."""

import argparse
import json
import os
import subprocess
import tempfile


def measure(gradloom: str, name: str, caches: str) -> str:
    watching = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
    # The first holds Gradloom's cache, and the second the driver's own.
    environment = {**os.environ, "XDG_CACHE_HOME": caches, "__GL_SHADER_DISK_CACHE_PATH": caches}
    with subprocess.Popen(watching, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            [row] = json.loads(subprocess.check_output([gradloom, "bench", "--json", name], env=environment))
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split()))
    return (
        f"first run {row['first_ms'] / 1e3:.2f} s, then {row['median_ms']:.2f} ms; "
        f"{peak / 1024:.2f} GiB in use, {row['planned_bytes'] / 2**30:.2f} GiB planned"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="gpt2_train_8x512", help="a row of `gradloom bench`")
    parser.add_argument("--gradloom", default="target/release/gradloom", help="the binary to run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as caches:
        for state in ["empty", "warm"]:
            print(f"{state} caches: {measure(arguments.gradloom, arguments.name, caches)}", flush=True)


if __name__ == "__main__":
    main()

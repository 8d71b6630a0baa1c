#!/usr/bin/env python3
"""Fits the constants of the GPU's cost model to profiles, and prints them.

Each file is the output of `gradloom bench ... --json --profile --tune 0`, from a build with the present constants.
Take them on an H100 or H200, whose profile is `DeviceProfile::LARGE`: BANDWIDTH and DISPATCH are fields of that.
Profile the greedy plans too (`--without fusion,layout,siblings`), or the model sees only kernels that it likes.
Needs numpy and scipy.
"""

import argparse
import json
import math
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

MODEL = Path(__file__).parents[1] / "src/plan/cost/gpu.rs"
PROFILE = Path(__file__).parents[1] / "codegen/src/profile.rs"
WARP = 32
MOST_THREADS_THAT_SHARE = 512
# They are no guesses, or only set the unit of the other constants.
FIXED = {"CORES", "FLOPS", "FLOPS_A_CYCLE"}
# What a kernel takes longer when it is submitted alone, as in a profile, than among others.
PROFILING_SECONDS = 1.5e-6
# A kernel with this share of a run has the full weight, and the least has this part of that.
FULL_SHARE = 0.02
LEAST_WEIGHT = 0.05
# Errors beyond this weigh less. They mostly come from data, such as a scale that was guessed wrongly.
USUAL_ERROR = 0.1
# The pull towards the present constants, which holds those that the kernels say little about.
INERTIA = 0.3

Floats = NDArray[np.float64]
Constants = dict[str, float]


class Kernels:
    """The distinct GPU kernels of some profiles."""

    def __init__(self, files: list[Path]) -> None:
        distinct: dict[str, dict[str, Any]] = {}
        shares: dict[str, float] = defaultdict(float)
        for profile in (row["profile"] for file in files for row in json.loads(file.read_text())):
            total = sum(kernel["seconds"] * kernel["count"] for kernel in profile)
            for kernel in (kernel for kernel in profile if kernel["dispatches"]):
                key = json.dumps([kernel["kernel"], kernel["dispatches"]])
                distinct.setdefault(key, kernel)
                shares[key] += kernel["seconds"] * kernel["count"] / total
        self.kernels = list(distinct.values())
        self.seconds = self.column("seconds") - PROFILING_SECONDS
        self.bytes = self.column("bytes")
        self.weights = np.sqrt(np.minimum(np.array(list(shares.values())) / FULL_SHARE, 1) + LEAST_WEIGHT)
        # The kernel of each dispatch, and the dispatches' counts by name.
        self.owners = np.array([at for at, kernel in enumerate(self.kernels) for _ in kernel["dispatches"]])
        dispatches = [dispatch for kernel in self.kernels for dispatch in kernel["dispatches"]]
        names = dispatches[0].keys() - {"summary"}
        self.effort = {name: np.array([float(dispatch[name]) for dispatch in dispatches]) for name in names}

    def column(self, name: str) -> Floats:
        return np.array([float(kernel[name]) for kernel in self.kernels])

    def estimates(self, rate: Constants) -> Floats:
        """The model of gpu.rs."""
        effort = self.effort
        warps = np.ceil(effort["groups"] / rate["CORES"]) * np.ceil(effort["threads"] / WARP)
        issuing = effort["instructions"] * rate["ISSUE"] + effort["matrix_products"] * rate["MATRIX_ISSUE"]
        loading = effort["cache_lines"] * rate["CACHE_LINE"] + effort["shared_lines"] * rate["SHARED_LINE"]
        latency = (
            effort["instructions"] * rate["INSTRUCTION_LATENCY"]
            + effort["stored_sectors"] * rate["STORE_LATENCY"]
            + effort["barriers"] * rate["BARRIER_LATENCY"]
            + effort["waits"] * rate["LOAD_LATENCY"]
        )
        turns = np.maximum(warps / rate["RESIDENT_WARPS"], 1)
        clock = rate["FLOPS"] / rate["CORES"] / rate["FLOPS_A_CYCLE"]
        computing = np.linalg.norm([warps * issuing, warps * loading, turns * latency], axis=0) / clock
        is_alone = effort["threads"] > MOST_THREADS_THAT_SHARE
        sharing, alone = (np.bincount(self.owners, computing * which) for which in (~is_alone, is_alone))
        working = np.hypot(self.bytes / rate["BANDWIDTH"], sharing) + alone
        seconds: Floats = np.bincount(self.owners) * rate["DISPATCH"] + working
        return seconds

    def errors(self, constants: Constants) -> Floats:
        """The logarithm of each estimate over its time."""
        errors: Floats = np.log(self.estimates(constants) / self.seconds)
        return errors

    def summary(self, constants: Constants) -> str:
        half, most = np.expm1(np.quantile(np.abs(self.errors(constants)), [0.5, 0.9]))
        return f"half of {len(self.kernels)} estimates are within {half:.0%}, and nine in ten within {most:.0%}"


def fit(kernels: Kernels, present: Constants) -> Constants:
    names = [name for name in present if name not in FIXED]

    def scaled(logarithms: Floats) -> Constants:
        return present | {name: present[name] * np.exp(own) for name, own in zip(names, logarithms, strict=True)}

    def residuals(logarithms: Floats) -> Floats:
        return np.concatenate([kernels.weights * kernels.errors(scaled(logarithms)), INERTIA * logarithms])

    return scaled(least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=USUAL_ERROR).x)


def present_constants() -> Constants:
    """Those of the model, and the large GPU's profile."""
    declared = re.findall(r"^const (\w+): f64 = (.+);$", MODEL.read_text(), re.MULTILINE)
    large = PROFILE.read_text().partition("pub const LARGE")[2].partition("};")[0].replace("GIGA", "1e9")
    fields = {name: math.prod(map(float, value.split("*"))) for name, value in re.findall(r"(\w+): (\d.*),", large)}
    return {name: float(value) for name, value in declared} | {
        "CORES": fields["cores"],
        "FLOPS": fields["flops"],
        "BANDWIDTH": fields["bandwidth"],
        "DISPATCH": fields["dispatch_nanoseconds"] / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    kernels = Kernels(parser.parse_args().files)
    present = present_constants()
    if not np.allclose(kernels.estimates(present), kernels.column("estimated_seconds"), atol=0):
        sys.exit(f"the profiles' estimates are not this script's: they are of another build, or {MODEL} has changed")
    fitted = fit(kernels, present)
    for name, value in fitted.items():
        print(f"{name:22}{present[name]:10.3g}{value:10.3g}")
    print(f"now: {kernels.summary(present)}\nfitted: {kernels.summary(fitted)}")


if __name__ == "__main__":
    main()

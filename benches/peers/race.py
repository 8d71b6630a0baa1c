#!/usr/bin/env python3
"""Races `gradloom bench MODEL` against its peers on the programs of zoo.py, which reach it as ONNX files.

Each program is timed as a forward pass, and as a step of SGD on the mean square of its output. On a GPU the peer is
the better of PyTorch's eager mode and a CUDA graph, in f32 with TF32 off, or under `relaxed` with bf16 autocast. On
the CPU it is ONNX Runtime for the forward pass and PyTorch for the step. `error` is the distance of Gradloom's output,
or of its first loss, from PyTorch's in f32, as a share of that one's norm.

Needs torch, torchvision, transformers, onnxscript and, for the CPU, onnxruntime.
"""

import argparse
import hashlib
import json
import multiprocessing
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import zoo
from compare import Call, graphed, median_ms
from rows import autocast
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

MODES = ["forward", "step"]
LIBRARIES = ["torch", "torchvision", "transformers"]
# That of `gradloom bench --train`.
LEARNING_RATE = 1e-6
CPU_THREADS = 2
# A CPU's speed drifts with its neighbours' work, so the two sides take turns and each keeps its median.
TURNS = {"cuda": 1, "cpu": 3}
# An export takes one core, and up to a few GiB.
EXPORTS_AT_ONCE = 6
# Far above f32's rounding over a deep network, and far below the effect of any wrong kernel.
LARGEST_ERROR = 1e-3
# The same for products of halves.
LARGEST_RELAXED_ERROR = 2e-2
HEADINGS = f"{'':26}{'':8}{'peer':>10}{'gradloom':>10}{'ratio':>8}{'first s':>9}{'kernels':>9}{'host':>6}{'MiB':>7}"


@dataclass(frozen=True)
class Result:
    """A program's times in one mode."""

    # Gradloom's over the peer's.
    ratio: float
    # Gradloom's without each group of choices, over that with all.
    slowdowns: dict[str, float]


@dataclass(frozen=True)
class Files:
    """Where a program's export lies. The folder's name changes with zoo.py and with the libraries that it uses."""

    folder: Path

    @staticmethod
    def of(name: str, cache: Path) -> "Files":
        versions = [Path(zoo.__file__).read_text(), *(sys.modules[library].__version__ for library in LIBRARIES)]
        return Files(cache / f"{name}-{hashlib.sha256(repr(versions).encode()).hexdigest()[:8]}")

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def inputs(self) -> Path:
        """Written last, so the export is whole if this exists."""
        return self.folder / "inputs.safetensors"

    @property
    def outputs(self) -> Path:
        return self.folder / "outputs.safetensors"


def recurrent_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]


def named(inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
    return {f"x{position}": tensor for position, tensor in enumerate(inputs)}


def export(name: str, files: Files) -> None:
    torch.set_num_threads(CPU_THREADS)
    module, inputs = zoo.build(name)
    files.folder.mkdir(parents=True, exist_ok=True)
    # The older exporter keeps a recurrent layer as one operator.
    dynamo = not recurrent_layers(module)
    names = list(named(inputs))
    torch.onnx.export(module, inputs, files.model, input_names=names, output_names=["y"], dynamo=dynamo, verbose=False)
    save_file(named(inputs), files.outputs)
    files.outputs.rename(files.inputs)


def pytorch_calls(module: nn.Module, inputs: tuple[Tensor, ...], is_relaxed: bool) -> dict[str, Call]:
    optimiser = torch.optim.SGD(module.parameters(), LEARNING_RATE, fused=True)
    # cuDNN has no gradient for a recurrent layer outside training mode.
    recurrent = recurrent_layers(module)

    def output() -> Tensor:
        with autocast(inputs[0].device.type, is_relaxed):
            return module(*inputs)

    def forward() -> None:
        for layer in recurrent:
            layer.eval()
        with torch.no_grad():
            output()

    def step() -> None:
        for layer in recurrent:
            layer.train()
        optimiser.zero_grad()
        output().square().mean().backward()
        optimiser.step()

    return {"forward": forward, "step": step}


def onnx_runtime_call(files: Files) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CPU_THREADS
    session = onnxruntime.InferenceSession(files.model, options, providers=["CPUExecutionProvider"])
    feeds = {name: tensor.numpy() for name, tensor in load_file(files.inputs).items()}
    return lambda: session.run(None, feeds)


def time_peer(calls: dict[str, Call], device: str) -> dict[str, float]:
    if device == "cpu":
        return {mode: median_ms(call, lambda: None) for mode, call in calls.items()}
    # All eager times come first, since CUDA may be of no use after a capture that fails.
    times = {mode: median_ms(call, torch.cuda.synchronize) for mode, call in calls.items()}
    for mode, call in calls.items():
        try:
            times[mode] = min(times[mode], median_ms(graphed((call, [])), torch.cuda.synchronize))
        except RuntimeError as error:
            print(f"no CUDA graph of the {mode}: {str(error).splitlines()[0]}", file=sys.stderr)
    return times


def time_gradloom(files: Files, mode: str, expected: Tensor, arguments: argparse.Namespace) -> dict[str, Any]:
    """The figures of `bench --json`, and `error`."""
    command = [arguments.gradloom, "bench", files.model, "--input", files.inputs, "--output", files.outputs, "--json"]
    command += ["--numerics", arguments.numerics]
    command += ["--tune", arguments.tune] if arguments.tune else []
    command += ["--train"] if mode == "step" else []
    command += ["--profile"] if arguments.profile else []
    command += ["--ablate"] if arguments.ablate else []
    command += ["--backend", "cpu", "--threads", str(CPU_THREADS)] if arguments.device == "cpu" else []
    done = subprocess.run(command, capture_output=True, text=True, timeout=arguments.timeout, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip())
    if arguments.profile:
        print(done.stderr, file=sys.stderr)
    (result,) = load_file(files.outputs).values()
    wanted = expected.square().mean() if mode == "step" else expected
    figures: dict[str, Any] = json.loads(done.stdout)[0]
    return figures | {"error": float((result.double() - wanted).norm() / wanted.norm())}


def race(name: str, arguments: argparse.Namespace) -> dict[str, Result]:
    """Prints a row for each mode, and gives those whose results are right."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_num_threads(CPU_THREADS)
    files = Files.of(name, arguments.cache)
    module, inputs = zoo.build(name)
    module.to(arguments.device)
    inputs = tuple(tensor.to(arguments.device) for tensor in inputs)
    with torch.no_grad():
        expected = module(*inputs).cpu().double()
    is_relaxed = arguments.numerics == "relaxed"
    calls = {mode: call for mode, call in pytorch_calls(module, inputs, is_relaxed).items() if mode in arguments.modes}
    if arguments.device == "cpu" and "forward" in calls:
        calls["forward"] = onnx_runtime_call(files)

    theirs = []
    ours: dict[str, list[dict[str, Any]]] = {mode: [] for mode in calls}
    for _ in range(TURNS[arguments.device]):
        theirs.append(time_peer(calls, arguments.device))
        for mode in list(ours):
            try:
                ours[mode].append(time_gradloom(files, mode, expected, arguments))
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"{name:26}{mode:8}{theirs[-1][mode]:10.3f}  failed: {error}", flush=True)
                del ours[mode]

    results = {}
    for mode, turns in ours.items():
        peer = statistics.median(times[mode] for times in theirs)
        own = statistics.median(figures["median_ms"] for figures in turns)
        first = turns[0]
        is_right = first["error"] <= (LARGEST_RELAXED_ERROR if is_relaxed else LARGEST_ERROR)
        print(
            f"{name:26}{mode:8}{peer:10.3f}{own:10.3f}{own / peer:8.2f}{first['first_ms'] / 1e3:9.1f}"
            f"{first['kernels']:9}{first['host_kernels']:6}{first['planned_bytes'] / 2**20:7.0f}"
            f"{first['error']:9.1e}{'' if is_right else '  WRONG'}",
            flush=True,
        )
        if is_right:
            slowdowns = {ablation["without"]: ablation["slowdown"] for ablation in first.get("ablations", [])}
            results[mode] = Result(own / peer, slowdowns)
    return results


def print_slowdowns(mode: str, results: dict[str, Result]) -> None:
    rows = {name: result.slowdowns for name, result in results.items()}
    groups = list(next(iter(rows.values())))
    means = {group: statistics.geometric_mean(row[group] for row in rows.values()) for group in groups}
    print(f"\n{f'{mode}, without':26}" + "".join(f"{group:>13}" for group in groups))
    for name, row in (rows | {"geometric mean": means}).items():
        print(f"{name:26}" + "".join(f"{row[group]:13.3f}" for group in groups))


def fresh_processes(count: int) -> ProcessPoolExecutor:
    """Each task gets a process of its own, which finds the libraries imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    return ProcessPoolExecutor(count, context, max_tasks_per_child=1)


def export_all(names: list[str], cache: Path) -> list[str]:
    """Exports those that the cache lacks, and gives the names of all that it then has."""
    files = {name: Files.of(name, cache) for name in names}
    with fresh_processes(min(EXPORTS_AT_ONCE, multiprocessing.cpu_count())) as pool:
        jobs = {name: pool.submit(export, name, files[name]) for name in names if not files[name].inputs.exists()}
        for name, job in jobs.items():
            error = job.exception()
            print(f"{name}: the export failed: {error}" if error else f"exported {name}", file=sys.stderr)
    return [name for name in names if files[name].inputs.exists()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the programs to race (default: the device's own)")
    parser.add_argument("--modes", default=",".join(MODES), help="forward, step or both (default: both)")
    parser.add_argument("--device", choices=list(TURNS), default="cuda")
    parser.add_argument("--numerics", default="envelope", help="Gradloom's posture (default: envelope)")
    parser.add_argument("--tune", metavar="SECONDS", help="Gradloom's budget for tuning before its first run")
    parser.add_argument("--gradloom", default="target/release/gradloom", help="the binary to run")
    parser.add_argument("--cache", type=Path, default=Path("target/zoo"), help="for exports (default: target/zoo)")
    parser.add_argument("--timeout", type=float, default=120, help="the seconds that Gradloom gets for a row")
    parser.add_argument("--profile", action="store_true", help="also print Gradloom's profiles, to stderr")
    parser.add_argument("--ablate", action="store_true", help="also time Gradloom without each group of choices")
    arguments = parser.parse_args()
    arguments.names = arguments.names or list(zoo.ON_CPU if arguments.device == "cpu" else zoo.ON_GPU)
    arguments.modes = arguments.modes.split(",")
    for given, known in [(arguments.names, list(zoo.PROGRAMS)), (arguments.modes, MODES)]:
        if unknown := [word for word in given if word not in known]:
            parser.error(f"{', '.join(unknown)}: not among {', '.join(known)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; pass --device cpu")
    if not Path(arguments.gradloom).is_file():
        parser.error(f"there is no file {arguments.gradloom}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    exported = export_all(arguments.names, arguments.cache)
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else f"{CPU_THREADS} threads"
    print(f"PyTorch {torch.__version__} on {machine}, Gradloom under {arguments.numerics}; times in ms")
    print(f"{HEADINGS}{'error':>9}", flush=True)
    results: dict[str, dict[str, Result]] = {mode: {} for mode in arguments.modes}
    for name in exported:
        with fresh_processes(1) as pool:
            job = pool.submit(race, name, arguments)
        if error := job.exception():
            print(f"{name:26}failed: {error}", flush=True)
            continue
        for mode, result in job.result().items():
            results[mode][name] = result
    timed = {mode: own for mode, own in results.items() if own}
    for mode, own in timed.items():
        ratios = [result.ratio for result in own.values()]
        mean = statistics.geometric_mean(ratios)
        print(f"{'geometric mean':26}{mode:8}{mean:28.2f}  of {len(own)}, and at worst {max(ratios):.2f}")
    if arguments.ablate:
        for mode, own in timed.items():
            print_slowdowns(mode, own)
    return 0 if all(len(own) == len(arguments.names) for own in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

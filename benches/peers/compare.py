#!/usr/bin/env python3
"""Times peers on the rows of `gradloom bench`, and prints Gradloom's time as a ratio to the best mode's.

The modes are PyTorch's three and, on the CPU, ONNX Runtime on PyTorch's export. Needs torch, transformers and
torchvision for the models, and onnxruntime and onnxscript for that mode. All report the median wall time of one
call after warm-up, with the inputs resident and the device drained. All have the same threads. TF32 is off. A row
whose name ends in `_relaxed` has bf16 autocast.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from rows import ROWS, Function, Training, Workload

WARM_UP_SECONDS = 1.0
TIMED_SECONDS = 0.25
LEAST_RUNS = 5

Call = Callable[[], object]


def eager(workload: Workload) -> Call:
    function, inputs = workload
    return lambda: function(*inputs)


def graphed(workload: Workload) -> Call:
    # Libraries pick their algorithms and allocate on the first calls, which a capture forbids.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            eager(workload)()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        eager(workload)()
    replay: Call = graph.replay
    return replay


def compiled(workload: Workload) -> Call:
    function, inputs = workload
    torch.compiler.reset()
    if isinstance(function, Training):
        function.loss = torch.compile(function.loss, dynamic=False)
        return eager(workload)
    return eager((torch.compile(function, dynamic=False), inputs))


def onnx_runtime(workload: Workload) -> Call:
    import onnxruntime

    function, inputs = workload
    module = function if isinstance(function, torch.nn.Module) else Function(function).eval()
    model = torch.onnx.export(module, tuple(inputs), verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    feeds = {declared.name: tensor.numpy() for declared, tensor in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feeds)


MODES: dict[str, Callable[[Workload], Call]] = {
    "eager": eager,
    "graph": graphed,
    "compile": compiled,
    "onnx": onnx_runtime,
}
DEVICE_MODES = {"cuda": ["eager", "graph", "compile"], "cpu": ["eager", "compile", "onnx"]}


def median_ms(call: Call, drain: Call) -> float:
    def repeat(least: int, period: float) -> list[float]:
        began = time.perf_counter()
        times: list[float] = []
        while len(times) < least or time.perf_counter() - began < period:
            start = time.perf_counter()
            call()
            drain()
            times.append(time.perf_counter() - start)
        return times

    # The first call may compile, and so must not use up the warm-up.
    repeat(1, 0.0)
    repeat(2, WARM_UP_SECONDS)
    return statistics.median(repeat(LEAST_RUNS, TIMED_SECONDS)) * 1e3


def time_peers(name: str, modes: list[str], device: str) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device(device):
        workload = ROWS[name]()
    drain: Call = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = {}
    for mode in modes:
        try:
            with torch.no_grad():
                times[mode] = median_ms(MODES[mode](workload), drain)
        except RuntimeError as error:
            print(f"{name}: {mode} failed: {error}", file=sys.stderr)
    return times


def time_gradloom(arguments: argparse.Namespace, names: list[str]) -> dict[str, float]:
    if arguments.timings:
        text = arguments.timings.read_text()
    else:
        flags = ["--backend", "cpu", "--threads", str(torch.get_num_threads())] if arguments.device == "cpu" else []
        flags += ["--tune", arguments.tune] if arguments.tune else []
        command = [arguments.gradloom, "bench", "--json", "--numerics", arguments.numerics, *flags, *names]
        # A row that fails is reported on stderr and left out, and the others still count.
        text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout or "[]"
    return {row["name"]: row["median_ms"] for row in json.loads(text)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the rows to time (default: all)")
    parser.add_argument("--modes", help="any of eager,graph,compile,onnx (default: all that the device has)")
    parser.add_argument("--device", choices=list(DEVICE_MODES), default="cuda")
    parser.add_argument("--numerics", default="envelope", help="Gradloom's posture (default: envelope)")
    parser.add_argument("--tune", metavar="SECONDS", help="Gradloom's budget for tuning before its first run")
    parser.add_argument("--gradloom", default="target/release/gradloom", help="the binary to run")
    parser.add_argument("--timings", type=Path, help="the output of `gradloom bench --json`, in place of running it")
    arguments = parser.parse_args()
    available = DEVICE_MODES[arguments.device]
    arguments.modes = arguments.modes.split(",") if arguments.modes else available
    for given, known in [(arguments.names, list(ROWS)), (arguments.modes, available)]:
        if unknown := [word for word in given if word not in known]:
            parser.error(f"{', '.join(unknown)}: not among {', '.join(known)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device; pass --device cpu")
    if not Path(arguments.timings or arguments.gradloom).is_file():
        parser.error(f"there is no file {arguments.timings or arguments.gradloom}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    names = arguments.names or list(ROWS)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True

    ours = time_gradloom(arguments, names)
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"PyTorch {torch.__version__} on {machine}, Gradloom under {arguments.numerics}; times in ms")
    print(f"{'':32}" + "".join(f"{title:>10}" for title in [*arguments.modes, "gradloom", "ratio"]))
    is_complete = True
    for name in names:
        theirs = time_peers(name, arguments.modes, arguments.device)
        ratio = ours[name] / min(theirs.values()) if name in ours and theirs else None
        cells = [*(theirs.get(mode) for mode in arguments.modes), ours.get(name), ratio]
        is_complete &= None not in cells
        print(f"{name:32}" + "".join(f"{'-':>10}" if cell is None else f"{cell:10.3f}" for cell in cells), flush=True)
    return 0 if is_complete else 1


if __name__ == "__main__":
    sys.exit(main())

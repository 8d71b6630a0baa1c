#!/usr/bin/env python3
"""Races the rows of `gradloom bench` that hold long loops against `jax.lax.scan`, on the CPU.

The two take turns, and each keeps its median. Compiling is tracing, planning and generating code, from an empty
cache. Gradloom's is its time to the first result, less that of one run. Needs JAX.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

TURNS = 3
RUNS = 5

# A loss, and the arguments by which it is differentiated.
Workload = tuple[Callable[..., Array], list[Array]]


def normal(*shape: int) -> Array:
    return jax.random.normal(jax.random.key(0), shape)


def lstm(steps: int, batch: int, width: int) -> Workload:
    x = normal(batch, steps, width)

    def loss(input_weight: Array, hidden_weight: Array, input_bias: Array, hidden_bias: Array) -> Array:
        def step(state: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
            hidden, cell = state
            admit, forget, candidate, emit = jnp.split(gates + hidden @ hidden_weight.T + hidden_bias, 4, axis=-1)
            cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
            hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
            return (hidden, cell), hidden

        zeros = jnp.zeros((batch, width))
        _, outputs = jax.lax.scan(step, (zeros, zeros), x.swapaxes(0, 1) @ input_weight.T + input_bias)
        return jnp.mean(outputs * outputs)

    # That of PyTorch's initial weights.
    deviation = (3 * width) ** -0.5
    shapes = [(4 * width, width)] * 2 + [(4 * width,)] * 2
    return loss, [deviation * normal(*shape) for shape in shapes]


def heat(steps: int, side: int) -> Workload:
    def loss(start: Array, logit: Array) -> Array:
        rate = 0.2 * jax.nn.sigmoid(logit)

        def step(plate: Array, _: None) -> tuple[Array, None]:
            framed = jnp.pad(plate, 1)
            neighbours = framed[:-2, 1:-1] + framed[2:, 1:-1] + framed[1:-1, :-2] + framed[1:-1, 2:]
            return plate + rate * (neighbours - 4 * plate), None

        last, _ = jax.lax.scan(step, start, length=steps)
        return jnp.sum(last * last)

    return loss, [normal(side, side), normal()]


def pendulums(steps: int, count: int) -> Workload:
    start = normal(count)
    tick = 1e-3

    def loss(stiffness: Array) -> Array:
        def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            angle, speed = state
            speed = speed - tick * stiffness * jnp.sin(angle)
            return (angle + tick * speed, speed), None

        (last, _), _ = jax.lax.scan(step, (start, start), length=steps)
        return jnp.sum(last)

    return loss, [normal(count)]


ROWS: dict[str, Callable[[], Workload]] = {
    "lstm_gradient_1000x1x32": lambda: lstm(1000, 1, 32),
    "lstm_gradient_1000x16x128": lambda: lstm(1000, 16, 128),
    "heat_gradient_5000x64x64": lambda: heat(5000, 64),
    "pendulums_gradient_10000x4096": lambda: pendulums(10_000, 4096),
}


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """What `call` gives, and its milliseconds."""
    began = time.perf_counter()
    result = jax.block_until_ready(call())  # type: ignore[no-untyped-call, unused-ignore]
    return result, (time.perf_counter() - began) * 1e3


def time_jax(name: str) -> tuple[float, float]:
    """The milliseconds of a run, and of compiling."""
    jax.clear_caches()  # type: ignore[no-untyped-call, unused-ignore]
    loss, arguments = ROWS[name]()
    gradient = jax.jit(jax.grad(loss, range(len(arguments))))
    compiled, compiling = timed(lambda: gradient.lower(*arguments).compile())
    return statistics.median(timed(lambda: compiled(*arguments))[1] for _ in range(RUNS)), compiling


def time_gradloom(name: str, binary: str) -> tuple[float, float]:
    """The same."""
    command = [binary, "bench", name, "--backend", "cpu", "--json"]
    (figures,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return figures["median_ms"], figures["first_ms"] - figures["median_ms"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ROWS), help="the rows (default: all)")
    parser.add_argument("--gradloom", default="target/release/gradloom", help="the binary to run")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in ROWS]:
        parser.error(f"{', '.join(unknown)}: not among {', '.join(ROWS)}")
    print(f"JAX {jax.__version__}; times in ms")
    print(f"{'':32}{'JAX':>10}{'gradloom':>10}{'ratio':>8}{'compiling: JAX':>18}{'gradloom':>10}")
    for name in arguments.names:
        turns = [(*time_jax(name), *time_gradloom(name, arguments.gradloom)) for _ in range(TURNS)]
        peer, peer_compiling, own, compiling = map(statistics.median, zip(*turns, strict=True))
        print(f"{name:32}{peer:10.1f}{own:10.1f}{own / peer:8.2f}{peer_compiling:18.0f}{compiling:10.0f}", flush=True)


if __name__ == "__main__":
    main()

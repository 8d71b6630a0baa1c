"""Runs each NAME.mlir in a folder on the tensors in NAME.arguments, and writes NAME.results."""

import sys
from pathlib import Path

import jax
from gradloom_module import COMPILER_OPTIONS, Module
from safetensors.numpy import load_file, save_file

# XLA rewrites the module as usual, but makes its machine code in a fifth of the time.
QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


def main() -> None:
    for path in Path(sys.argv[1]).glob("*.mlir"):
        try:
            run = jax.jit(Module(path), compiler_options=COMPILER_OPTIONS | QUICK)
            results = jax.device_get(run(load_file(path.with_suffix(".arguments"))))
        except Exception as error:
            error.add_note(path.read_text())
            raise
        save_file(results, path.with_suffix(".results"))


if __name__ == "__main__":
    main()

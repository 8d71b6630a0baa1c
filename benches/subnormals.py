#!/usr/bin/env python3
"""Counts how often a training step of a pretrained language model meets the slow ways of exact arithmetic on a GPU.

It takes one step in PyTorch, and applies the test of Gradloom's exact tiles to the operands of every product. It also
counts the subnormal results of all other ops. Needs torch and transformers.
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

# The first of `EXACT_SHAPES`, and the bound of `tile_sums.rs`.
TILE_ROWS, TILE_COLUMNS, STEP_DEPTH = 128, 64, 32
LEAST_SAFE_EXPONENTS = 2 * 127 - 80
GREATEST_EXPONENT = 255
LENGTH = 512
# The step stands for one sequence in a batch of so many, whose mean loss makes the gradients smaller.
BATCH = 8


def exponents(x: Tensor) -> Tensor:
    """The biased ones. Zeros count as having the greatest."""
    sizes = x.contiguous().view(torch.int32) & 0x7FFFFFFF
    return torch.where(sizes == 0, GREATEST_EXPONENT, sizes >> 23).to(torch.int16)


def least_exponents(x: Tensor, tile_lines: int) -> Tensor:
    """That of each tile's part of each step, for an operand of [batch, lines, depth]."""
    batch, lines, depth = x.shape
    padding = (0, -depth % STEP_DEPTH, 0, -lines % tile_lines)
    padded = torch.nn.functional.pad(exponents(x), padding, value=GREATEST_EXPONENT)
    return padded.view(batch, -1, tile_lines, padded.shape[2] // STEP_DEPTH, STEP_DEPTH).amin((2, 4))


class Census(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # noqa: ANN401
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "bmm", "addmm"):
            self.count_product(*(x if x.dim() == 3 else x[None] for x in args[-2:]))
        elif isinstance(result, Tensor) and result.dtype == torch.float32 and not op.is_view:
            self.counts["results"] += result.numel()
            self.counts["subnormal results"] += int((exponents(result) == 0).sum())
        return result

    def count_product(self, a: Tensor, b: Tensor) -> None:
        of_a = least_exponents(a, TILE_ROWS)[:, :, None]
        of_b = least_exponents(b.mT, TILE_COLUMNS)[:, None]
        has_subnormal = (of_a == 0) | (of_b == 0)
        has_tiny_products = (of_a + of_b < LEAST_SAFE_EXPONENTS) & ~has_subnormal
        terms = a.numel() * b.shape[2]
        self.counts["terms"] += terms
        self.counts["tiny"] += round(terms * has_tiny_products.float().mean().item())
        self.counts["subnormal"] += round(terms * has_subnormal.float().mean().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("text", type=Path, help=f"a file of at least {LENGTH} tokens")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="eager", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(arguments.text.read_text(), return_tensors="pt", truncation=True, max_length=LENGTH).input_ids
    with Census() as census:
        (model(ids, labels=ids).loss / BATCH).backward()
    counts = census.counts
    print(f"terms in steps with tiny products:       {counts['tiny'] / counts['terms']:.3%}")
    print(f"terms in steps with a subnormal operand: {counts['subnormal'] / counts['terms']:.3%}")
    print(f"subnormal results of other ops:          {counts['subnormal results'] / counts['results']:.5%}")


if __name__ == "__main__":
    main()

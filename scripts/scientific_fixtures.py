#!/usr/bin/env python3
"""Writes what tests/science compares with: the values and gradients of JAX and SciPy, in f64.

PyTorch gives those that they lack. A case has operands `NAME/x0..`, results `NAME/y0..`, and gradients `NAME/d0..` of
the sum of all results, each element weighted by the cosine of its position. Needs jax, safetensors and torch.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
import torch
from jax import Array
from jax.scipy import linalg
from safetensors.numpy import save_file
from torch.nn import functional

jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]

FILE = Path(__file__).parent.parent / "tests/science/fixtures/answers.safetensors"
Floats = np.typing.NDArray[np.float64]
random = np.random.default_rng(0)
tensors: dict[str, Floats] = {}


def normal(*shape: int) -> Floats:
    return random.standard_normal(shape)


def with_spectrum(values: Floats) -> Floats:
    """A symmetric matrix with these eigenvalues."""
    vectors, _ = np.linalg.qr(normal(len(values), len(values)))
    return np.asarray(vectors * values @ vectors.T)


def positive_definite(*shape: int) -> Floats:
    x = normal(*shape, shape[-1])
    return np.asarray(x @ x.mT / shape[-1] + np.eye(shape[-1]))


def weights(shape: tuple[int, ...]) -> Floats:
    return np.reshape(np.cos(np.arange(np.prod(shape, dtype=int), dtype=np.float64)), shape)


def store(name: str, **groups: Any) -> None:  # noqa: ANN401
    for letter, group in groups.items():
        for number, tensor in enumerate(group):
            tensors[f"{name}/{letter}{number}"] = np.array(tensor, np.float64, order="C")


def listed(results: Any) -> list[Any]:  # noqa: ANN401
    return list(results) if isinstance(results, tuple) else [results]


def case(name: str, function: Callable[..., Any], *operands: Floats) -> None:
    def loss(operands: tuple[Floats, ...]) -> Array:
        return jnp.stack([(y * weights(y.shape)).sum() for y in listed(function(*operands))]).sum()

    store(name, x=operands, y=listed(function(*operands)), d=jax.grad(loss)(operands))


def torch_case(name: str, function: Callable[..., torch.Tensor], *operands: Floats) -> None:
    leaves = [torch.tensor(operand, requires_grad=True) for operand in operands]
    y = function(*leaves)
    gradients = torch.autograd.grad(y, leaves, torch.tensor(weights(tuple(y.shape))))
    store(name, x=operands, y=[y.detach().numpy()], d=[gradient.numpy() for gradient in gradients])


def leading_signs(columns: Array) -> Array:
    """Those that make each column's element of the greatest magnitude positive."""
    return jnp.sign(jnp.take_along_axis(columns, jnp.abs(columns).argmax(-2, keepdims=True), -2))


def qr(a: Array) -> tuple[Array, Array]:
    """JAX has no derivative for a wide matrix, so its last columns are apart."""
    side = min(a.shape[-2:])
    q, r = jnp.linalg.qr(a[..., :side])
    signs = jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))
    q, r = q * signs[..., None, :], r * signs[..., None]
    return q, jnp.concatenate([r, q.mT @ a[..., side:]], -1)


def eigh(a: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(a)
    return values, vectors * leading_signs(vectors)


def top_eigenpair(a: Array) -> tuple[Array, Array]:
    values, vectors = eigh(a)
    return values[-1], vectors[:, -1]


def svd(a: Array) -> tuple[Array, Array, Array]:
    u, values, vt = jnp.linalg.svd(a, full_matrices=False)
    signs = leading_signs(vt.mT if a.shape[-2] >= a.shape[-1] else u)
    return u * signs, values, vt * signs.mT


def linear_algebra() -> None:
    hilbert = scipy.linalg.hilbert(8)
    for name, a in {"batch": positive_definite(2, 3, 5), "blocked": positive_definite(70), "hilbert": hilbert}.items():
        case(f"cholesky_{name}", jnp.linalg.cholesky, a)
    triangle = normal(67, 67) / 8 + 2 * np.eye(67)
    case("solve_lower", partial(linalg.solve_triangular, lower=True), triangle, normal(67, 3))
    case("solve_upper", partial(linalg.solve_triangular, lower=False), triangle[:9, :9], normal(9))
    case("cholesky_solve", lambda a, b: linalg.cho_solve((a, True), b), triangle[:6, :6], normal(6, 2))
    case("solve_broadcast", jnp.linalg.solve, normal(2, 1, 4, 4), normal(3, 1, 3, 4, 2))
    case("solve_blocked", jnp.linalg.solve, normal(70, 70), normal(70))
    case("solve_hilbert", jnp.linalg.solve, hilbert, normal(8))
    case("solve_scaled", jnp.linalg.solve, normal(5, 5) * np.logspace(-20, 20, 5), normal(5))
    case("inverse", jnp.linalg.inv, normal(3, 6, 6))
    case("log_determinant", lambda a: tuple(jnp.linalg.slogdet(a)), normal(6, 7, 7))
    case("log_determinant_blocked", lambda a: tuple(jnp.linalg.slogdet(a)), normal(37, 37))
    for name, a in {"batch": normal(3, 6, 4), "wide": normal(3, 7), "blocked": normal(75, 41)}.items():
        case(f"qr_{name}", qr, a)
    case("qr_hilbert", qr, hilbert)
    vandermonde = np.vander(np.linspace(0, 1, 30), 9)
    for name, a in {"tall": normal(300, 5), "wide": normal(4, 9), "vandermonde": vandermonde}.items():
        case(f"least_squares_{name}", lambda a, b: jnp.linalg.lstsq(a, b)[0], a, normal(len(a), 2))
    case("eigh_batch", eigh, normal(3, 5, 5))
    case("eigh_large", eigh, normal(40, 40))
    repeated = with_spectrum(np.array([1.0, 1, 1, 2, 2, 5]))
    case("eigh_repeated", lambda a: jnp.log(jnp.linalg.eigvalsh(a)).sum(), repeated)
    case("eigh_identity", lambda a: jnp.log(jnp.linalg.eigvalsh(a)).sum(), np.eye(4))
    case("eigh_top_of_repeated", top_eigenpair, repeated)
    for name, a in {"batch": normal(2, 6, 4), "wide": normal(3, 7), "large": normal(33, 33)}.items():
        case(f"svd_{name}", svd, a)
    case("svd_repeated", lambda a: jnp.linalg.svd(a, compute_uv=False).sum(), repeated)
    store("svd_hilbert", x=[hilbert], y=[scipy.linalg.svdvals(hilbert)])


def transforms() -> None:
    def parts(z: Array) -> tuple[Array, Array]:
        return z.real, z.imag

    for length in [1, 12, 97, 256, 263, 360]:
        case(f"fft_{length}", lambda x, y: parts(jnp.fft.fft(x + 1j * y)), normal(1, length), normal(1, length))
    for length in [7, 257, 1024]:
        case(f"rfft_{length}", lambda x: parts(jnp.fft.rfft(x)), normal(1, length))
    case("ifft_axes", lambda x, y: parts(jnp.fft.ifftn(x + 1j * y, axes=(0, 2))), normal(5, 2, 16), normal(5, 2, 16))
    case("rfft_axes", lambda x: parts(jnp.fft.rfftn(x, axes=(2, 0))), normal(6, 2, 5))
    for length in [8, 9]:

        def inverse(x: Array, y: Array, length: int = length) -> Array:
            return jnp.fft.irfftn(x + 1j * y, (3, length), (1, 0))

        case(f"irfft_{length}", inverse, normal(5, 3), normal(5, 3))


def functions() -> None:
    def by_scipy(name: str, x: Floats, function: Callable[[Floats], Floats], slope: Floats) -> None:
        store(name, x=[x], y=[function(x)], d=[slope * weights(x.shape)])

    # All are f32s, so that both dtypes meet the same operands.
    def single(*parts: Floats) -> Floats:
        return np.concatenate(parts).astype(np.float32).astype(np.float64)

    case("atan2", jnp.arctan2, single(normal(40) * np.logspace(-6, 6, 40)), single(normal(40)))
    x = single(np.logspace(-15, 15, 60), np.linspace(0.05, 13, 120), -np.linspace(0.03, 20.7, 58))
    by_scipy("lgamma", x, scipy.special.gammaln, scipy.special.digamma(x))
    # SciPy's own trigamma loses digits below zero, so that is reflected here.
    trigamma = scipy.special.polygamma(1, np.where(x < 0, 1 - x, x))
    trigamma[x < 0] = (np.pi / np.sin(np.pi * (x - x.round())[x < 0])) ** 2 - trigamma[x < 0]
    by_scipy("digamma", x, scipy.special.digamma, trigamma)
    x = single(np.linspace(-6, 9, 150), np.linspace(9, 26, 50))
    by_scipy("erfc", x, scipy.special.erfc, -2 / np.sqrt(np.pi) * np.exp(-x * x))
    x = single(np.linspace(-0.99, 0.99, 100), np.logspace(-30, -1, 30), 1 - np.logspace(-7.2, -2, 30))
    by_scipy("erfinv", x, scipy.special.erfinv, np.sqrt(np.pi) / 2 * np.exp(scipy.special.erfinv(x) ** 2))
    x = 1 - np.logspace(-16, -8, 20)
    store("erfinv_near_one", x=[x], y=[scipy.special.erfinv(x)])

    case("cumprod", partial(jnp.cumprod, axis=0), normal(13, 3) * (np.arange(39).reshape(13, 3) % 17 != 10))
    case("cummax", partial(jax.lax.cummax, axis=1), normal(2, 21))
    case("log_cumsum_exp", partial(jax.lax.cumlogsumexp, axis=1), normal(2, 18) * [[1], [500]])
    rows, values = np.sort(normal(2, 11).round(1)), normal(2, 30).round(1)
    sides = [jax.vmap(partial(jnp.searchsorted, side=side))(rows, values) for side in ["left", "right"]]
    store("searchsorted", x=[rows, values], y=sides)
    case("segment_sum", lambda x: jax.ops.segment_sum(x, jnp.array([3, 0, -1, 3, 1]), 5), normal(5, 2))


def layers() -> None:
    for mode in ["nearest", "bilinear", "bicubic"]:
        for outside in ["zeros", "border", "reflection"]:
            for corners in [False, True]:
                sample = partial(functional.grid_sample, mode=mode, padding_mode=outside, align_corners=corners)
                torch_case(f"grid_{mode}_{outside}_{int(corners)}", sample, normal(2, 2, 3, 4), normal(2, 2, 4, 2))
    volume = partial(functional.grid_sample, align_corners=False)
    torch_case("grid_volume", volume, normal(1, 2, 3, 2, 4), normal(1, 2, 2, 3, 3) / 2)
    labels = torch.tensor([2, -100, 0, 4])
    torch_case("smoothed", lambda x: functional.cross_entropy(x, labels, label_smoothing=0.2), normal(4, 5))
    torch_case("soft", functional.cross_entropy, normal(4, 5), random.dirichlet(np.ones(5), 4))
    layer = partial(functional.conv_transpose2d, stride=2, padding=1, output_padding=1, groups=2)
    torch_case("transposed_convolution", layer, normal(1, 4, 3, 2), normal(4, 3, 3, 2), normal(6))


if __name__ == "__main__":
    linear_algebra()
    transforms()
    functions()
    layers()
    save_file(tensors, FILE)

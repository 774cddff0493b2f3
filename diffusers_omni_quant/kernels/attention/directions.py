"""Reduces each head's keys to the few directions in which its queries score them most differently.

They come from a subspace iteration on a sample. torch's eigensolvers would wait for the CPU, and its factorizations
start a library that needs GPU memory of its own, which a full card does not have.
"""

from __future__ import annotations

import torch

from ..launcher import Launcher
from ..rotation import rotated
from ..runtime import Operation, jit, tl

DIRECTIONS = 16
_ITERATIONS = 3


def trace(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]


def covariance(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With a trace of one, and the mean."""
    mean = rows.mean(-2, keepdim=True, dtype=torch.float32)
    rows = rows - mean
    products = rows.mT @ rows
    return products / trace(products).clamp_min(1e-30), mean


def _reference(vectors: torch.Tensor, duals: torch.Tensor) -> torch.Tensor:
    """Gram-Schmidt on columns, in the metric that turns `vectors` into `duals`. Gives the new duals.

    A column with nothing of its own left fades, where exact arithmetic would blow its noise up.
    """
    floor = (vectors * duals).sum((1, 2), keepdim=True) * 1e-6 + 1e-30
    columns = torch.arange(vectors.shape[2], device=vectors.device)
    for column in range(vectors.shape[2]):
        vector, dual = vectors[..., column, None], duals[..., column, None]
        overlaps = (vector * duals).sum(1, keepdim=True)
        square = overlaps[..., column, None].abs() + floor
        shares = torch.where(columns > column, overlaps / square, 0)
        vectors, duals = (
            vectors - vector * shares,
            torch.where(columns == column, dual * square.rsqrt(), duals - dual * shares),
        )
    return duals


@jit
def orthonormal_kernel(
    out: tl.tensor, vectors: tl.tensor, duals: tl.tensor, SIZE: tl.constexpr, DIRECTIONS: tl.constexpr
) -> None:
    columns = tl.arange(0, DIRECTIONS)[None, :]
    places = (tl.program_id(0) * SIZE + tl.arange(0, SIZE)[:, None]) * DIRECTIONS + columns
    own, others = tl.load(vectors + places), tl.load(duals + places)
    floor = tl.sum(own * others) * 1e-6 + 1e-30
    for column in range(DIRECTIONS):
        vector = tl.sum(tl.where(columns == column, own, 0.0), 1, keep_dims=True)
        dual = tl.sum(tl.where(columns == column, others, 0.0), 1, keep_dims=True)
        square = tl.abs(tl.sum(vector * dual)) + floor
        shares = tl.where(columns > column, tl.sum(vector * others, 0, keep_dims=True) / square, 0.0)
        own, others = (
            own - vector * shares,
            tl.where(columns == column, dual * tl.rsqrt(square), others - dual * shares),
        )
    tl.store(out + places, others)


_launcher = Launcher(orthonormal_kernel)


def _launch(vectors: torch.Tensor, duals: torch.Tensor) -> torch.Tensor:
    out = duals.new_empty(duals.shape)
    _launcher((len(out), 1, 1), 1, out, vectors.contiguous(), duals.contiguous(), *out.shape[1:])
    return out


orthonormal = Operation("orthonormal", _reference, _launch)


def points_of(query: torch.Tensor, key: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """One sample's keys as [heads, tokens, directions], judged by the given tokens."""
    heads, size = key.shape[1:]
    metric, _ = covariance(query[tokens].unflatten(1, (heads, -1)).transpose(0, 1).flatten(1, 2))
    spread, mean = covariance(key[tokens].transpose(0, 1))
    basis = metric @ rotated(torch.eye(DIRECTIONS, size, device=key.device), 64).T
    for _ in range(_ITERATIONS):
        grown = spread @ basis
        basis = orthonormal(grown, metric @ grown)
    basis = basis.to(key.dtype)
    return torch.baddbmm(mean.to(key.dtype) @ basis, key.transpose(0, 1), basis, beta=-1).bfloat16()

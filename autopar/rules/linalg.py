"""Decompositions of matrices, distances and Fourier transforms: sharded by their batch dimensions."""

import torch

from autopar.ir.graph import Op
from autopar.ir.program import Call
from autopar.rules.registry import rule
from autopar.rules.rule import Rule, Site, along, batched, describe, unshardable

aten = torch.ops.aten

# Per operand and result, how many dimensions follow the batch: 2 for a matrix, 1 for a vector, 0 for a number.
_BY_CORES = {
    "2 1 2": [aten._linalg_eigh, aten.linalg_eig, aten.linalg_householder_product],
    "2 1 2 2": [aten.linalg_ldl_solve, aten.linalg_lu_solve, aten.ormqr],
    "2 1 2 2 2": [aten.lu_unpack],
    "2 2": [aten.cholesky_inverse, aten.linalg_matrix_exp],
    "2 2 0": [aten.linalg_cholesky_ex, aten.linalg_inv_ex],
    "2 2 1": [aten.geqrf],
    "2 2 1 0": [aten.linalg_ldl_factor_ex, aten.linalg_lu_factor_ex],
    "2 2 1 2": [aten._linalg_svd],
    "2 2 2": [aten.cholesky_solve, aten.linalg_qr, aten.linalg_solve_triangular],
    "2 2 2 2": [aten.linalg_lu, aten.triangular_solve],
    "2 2 2 2 1 0": [aten._linalg_solve_ex],
}
_CORES = {target: cores for cores, targets in _BY_CORES.items() for target in targets}


@rule(*_CORES)
def _by_matrix(op: Op) -> Rule:
    cores = list(map(int, _CORES[op.target.overloadpacket].split()))
    if op.target is aten._linalg_solve_ex.default and op.operands[1].ndim < op.operands[0].ndim:
        # Torch tells a batch of vectors from a matrix by the sizes, which sharding would change.
        if op.operands[1].shape != op.operands[0].shape[:-1]:
            return unshardable(op)
        cores[1:3] = 1, 1
    return batched(op, cores)


def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.mT.contiguous().mT


@rule(aten._linalg_det, aten._linalg_slogdet)
def _determinant(op: Op) -> Rule:
    """Given a contiguous matrix, the kernel would factor its transpose. Where that is meant, the trace says so."""
    cores = [2, *[0] * (len(op.results) - 2), 2, 1]
    return batched(op, cores, local=lambda site: site.call(A=Call(by_columns, (site.operands[0],))))


@rule(aten.linalg_pinv.atol_rtol_tensor)
def _pseudoinverse(op: Op) -> Rule:
    return batched(op, [2, *[0] * (len(op.operands) - 1), 2])


@rule(aten._fft_c2c, aten._fft_r2c, aten._fft_c2r)
def _fourier(op: Op) -> Rule:
    return along(op, op.arguments["dim"])


@rule(aten._cdist_forward, aten._euclidean_dist)
def _distances(op: Op) -> Rule:
    return describe(op, "... m k, ... n k -> ... m n", whole="k", contraction=True)


@rule(aten._cdist_backward)
def _distances_backward(op: Op) -> Rule:
    labels = "... m n, ... m k, ... n k, ... m n -> ... m k"
    return describe(op, labels, whole="k", linear=[[0]], local=Site.packed, contraction=True)


rule(aten._pdist_forward, aten._pdist_backward)(lambda op: batched(op, 2, local=Site.packed))

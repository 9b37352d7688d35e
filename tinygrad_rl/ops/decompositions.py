"""cholesky, eigh, svd, slogdet and pinv.

A primitive has one output, so a decomposition packs its factors into one array, which the public
function cuts up again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Primitive, Rule, Value, builtin, raise_unless
from tinygrad_rl.ops.linalg import square_matrix
from tinygrad_rl.ops.operands import as_floats, value_of
from tinygrad_rl.ops.patterns import tril
from tinygrad_rl.ops.registry import implements_for_reals


class EighResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class SVDResult(NamedTuple):
    U: Value
    S: Value
    Vh: Value


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


def _onto_lower(g: Value) -> Value:
    """Return the gradient by a lower triangle that stands for a whole symmetric matrix."""
    return tril(g) + tril(g.mT, -1)


def _cholesky_rule(g: Value, low: Value, a: Value) -> Value:
    inner = tril(low.mT @ tril(g)) * (1 - np.eye(a.shape[-1], dtype=g.dtype) / 2)
    inverse = np.linalg.inv(low)
    return _onto_lower(inverse.mT @ inner @ inverse)


def _largest(x: Value, axes: int) -> Value:
    return abs(x).max(tuple(range(-axes, 0)), keepdims=True)


def _tied(gaps: Value, values: Value) -> Value:
    """Tell which gaps between eigenvalues or singular values are within their rounding error."""
    noise = 4 * gaps.shape[-1] * float(np.finfo(values.dtype).eps)
    return abs(gaps) <= noise * _largest(values, 1)[..., None]


def _over(numerator: Value, gaps: Value, tied: Value) -> Value:
    return numerator / np.where(tied, np.inf, gaps)


def _repeated(values: Value) -> Value:
    """Tell which eigenvalues or singular values equal another one."""
    values = value_of(values)
    if not values.size:
        return np.zeros(values.shape, bool)
    return _tied(values[..., None, :] - values[..., None], values).sum(-1) > 1


def _packed_eigh(a: Value) -> Value:
    """Return the eigenvalues as a row, above the matrix of eigenvectors."""
    values, vectors = np.linalg.eigh(a)
    return np.concatenate([values[..., None, :], vectors], -2)


def _eigh_factors(packed: Value) -> EighResult:
    values, vectors = packed[..., 0, :], packed[..., 1:, :]
    if type(packed) is np.ndarray:  # no derivative will be taken
        return EighResult(values, vectors)
    return EighResult(values, _vectors(vectors, _repeated(values)[..., None, :]))


def _is_nil(*gradients: Value) -> bool:
    """Tell whether gradients are known to be 0, as are those of vectors that nobody asked for."""
    return all(type(g) is np.ndarray and not np.count_nonzero(g) for g in gradients)


def _eigh_rule(g: Value, y: Value, a: Value) -> Value:
    if not a.size:
        return a
    (w, v), by_w = _eigh_factors(y), g[..., 0, :]
    if _is_nil(g[..., 1:, :]):
        return _onto_lower((v * by_w[..., None, :]) @ v.mT)
    overlap, gaps = v.mT @ g[..., 1:, :], w[..., None, :] - w[..., None]
    turn, tied = (overlap - overlap.mT) / 2, _tied(gaps, w)
    return _onto_lower((v @ _over(turn, gaps, tied) + v * by_w[..., None, :]) @ v.mT)


def _packed_svd(a: Value, full: bool) -> Value:
    """Return U, the singular values as a row, and V, one above the other, padded with zeros."""
    u, s, vh = np.linalg.svd(a, full)
    m, n = a.shape[-2:]
    packed = np.zeros((*a.shape[:-2], m + 1 + n, max(m, n) if full else min(m, n)), u.dtype)
    packed[..., :m, : u.shape[-1]], packed[..., m, : s.shape[-1]] = u, s
    packed[..., m + 1 :, : vh.shape[-2]] = vh.mT
    return packed


def _svd_factors(packed: Value, m: int, n: int, with_extra: bool) -> tuple[Value, Value, Value]:
    """Return U, the singular values and V. ``with_extra`` counts the columns of a full matrix."""
    s = packed[..., m, : min(m, n)]
    if type(packed) is np.ndarray:
        return packed[..., :m, :], s, packed[..., m + 1 :, :]
    ambiguous = _repeated(s)
    if m != n and s.size:  # the longer side has more directions, whose singular value is 0
        zero = _tied(value_of(s)[..., None, :], value_of(s))[..., 0, :]
        extra = zero.any(-1, keepdims=True) | np.full(packed.shape[-1] - min(m, n), abs(m - n) > 1)
        ambiguous = np.concatenate([ambiguous | zero, extra & with_extra], -1)
    vectors = _vectors(packed, ambiguous[..., None, :]) if s.size else packed
    return vectors[..., :m, :], s, vectors[..., m + 1 :, :]


def _svd_rule(g: Value, y: Value, a: Value, full: bool) -> Value:
    if not a.size:
        return a
    m, n = a.shape[-2:]
    # The extra columns are multiplied only by their own gradient, which is 0 or already NaN.
    factors = [
        _svd_factors(y, m, n, False),
        (g[..., :m, :], g[..., m, : min(m, n)], g[..., m + 1 :, :]),
    ]
    if m >= n:
        return _of_tall(*factors[0], *factors[1])
    return _of_tall(*factors[0][::-1], *factors[1][::-1]).mT


def _of_tall(all_u: Value, s: Value, v: Value, by_all_u: Value, by_s: Value, by_v: Value) -> Value:
    """Return the gradient by A = U diag(s) Vᵀ, which has no more columns than rows."""
    n = s.shape[-1]
    u, v, by_u, by_v = (x[..., :n] for x in (all_u, v, by_all_u, by_v))
    if _is_nil(by_all_u, by_v):
        return (u * by_s[..., None, :]) @ v.mT
    left, right, row = u.mT @ by_u, v.mT @ by_v, s[..., None, :]
    gaps, sums = row - row.mT, row + row.mT
    together, apart = left + right, left - right
    turn, twist = (together - together.mT) / 2, (apart - apart.mT) / 2
    tied, both_zero, zero = _tied(gaps, s), _tied(sums, s), _tied(row, s)
    share = u @ (_over(turn, gaps, tied) + _over(twist, sums, both_zero)) + u * by_s[..., None, :]
    if u.shape[-2] > n:  # U can also turn out of the space that it spans
        outward = by_u - u @ left
        if all_u.shape[-1] > n:
            outward = outward - all_u[..., n:] @ (by_all_u[..., n:].mT @ u)
        share = share + _over(outward, row, zero)
    return share @ v.mT


def _slogdet_rule(g: Value, y: Value, a: Value) -> Value:
    singular = (y[..., 0] == 0)[..., None, None]
    inverse = np.linalg.inv(np.where(singular, np.eye(a.shape[-1], dtype=a.dtype), a))
    by_log = g[..., 1, None, None]
    return np.where(singular & (by_log != 0), np.nan, by_log * inverse.mT)


def _pinv_rule(g: Value, p: Value, a: Value, **cutoff: Any) -> Value:
    """The slope among matrices of the same rank. Where the rank changes, pinv jumps."""
    outside_columns, outside_rows = g.mT - a @ (p @ g.mT), g.mT - (g.mT @ p) @ a
    return outside_columns @ (p @ p.mT) + p.mT @ (p @ outside_rows - g @ p.mT)


def _lapack(name: str, function: Callable[..., Value], rule: Rule) -> Primitive:
    """Declare a primitive on real arrays. A matrix that LAPACK fails on gives NaN, by itself."""

    def forward(a: Value, **params: Any) -> Value:
        a = np.asarray(a)
        try:
            return function(a, **params)
        except np.linalg.LinAlgError:
            if a.ndim > 2:
                return np.stack([forward(matrix, **params) for matrix in a])
            return function(np.eye(*a.shape, dtype=a.dtype), **params) * np.nan

    return builtin(name, forward, rule, kind="linalg")


_cholesky = _lapack("cholesky", np.linalg.cholesky, _cholesky_rule)
_eigh = _lapack("eigh", _packed_eigh, _eigh_rule)
_svd = _lapack("svd", _packed_svd, _svd_rule)
#: The vectors unchanged. Those of equal values are not unique, so they have no derivative, and give
#: a NaN if they reach the result. Any number in its place would be wrong for some V f(w) Vᵀ.
_vectors = builtin(
    "vectors",
    lambda v, ambiguous: v,
    lambda g, y, v, ambiguous: np.where(ambiguous, np.nan, g),
    None,
)
_slogdet = _lapack("slogdet", lambda a: np.stack(np.linalg.slogdet(a), -1), _slogdet_rule)
_pinv = _lapack("pinv", np.linalg.pinv, _pinv_rule)


def _matrix(name: str, a: Any) -> Value:
    if (a := as_floats(a)).ndim < 2:
        raise ShapeError(f"{name} needs a matrix, or a stack of them, and got shape {a.shape}.")
    return a


@implements_for_reals(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Value:
    """Return the triangle L for which a = L Lᵀ. As in NumPy, one triangle of a is read."""
    a = as_floats(square_matrix("cholesky", a))
    low = _cholesky(a.mT if upper else a)
    failed = np.isnan(low).any((-2, -1)) & np.isfinite(a).all((-2, -1))
    raise_unless(~failed, np.linalg.LinAlgError("Matrix is not positive definite"))
    return low.mT if upper else low


@implements_for_reals(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """Return the eigenvalues and eigenvectors of the symmetric matrix that has a's triangle."""
    return _eigh_factors(_eigh(_by_lower(a, UPLO)))


def _by_lower(a: Any, triangle: str) -> Value:
    if triangle.upper() not in ("L", "U"):
        raise ArgumentError(f'UPLO must be "L" or "U", and got {triangle!r}.')
    a = as_floats(square_matrix("eigh", a))
    return a if triangle.upper() == "L" else a.mT


@implements_for_reals(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Return U, S and Vh, for which a = U diag(S) Vh."""
    if hermitian:
        return NotImplemented
    a, full = _matrix("svd", a), bool(full_matrices and compute_uv)
    packed, (m, n) = _svd(a, full=full), a.shape[-2:]
    if not compute_uv:
        return packed[..., m, : min(m, n)]
    u, s, v = _svd_factors(packed, m, n, True)
    return SVDResult(u[..., :m], s, v[..., :n].mT)


@implements_for_reals(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    """Return the sign of the determinant, and the log of its size, which cannot overflow."""
    packed = _slogdet(as_floats(square_matrix("slogdet", a)))
    return SlogdetResult(packed[..., 0], packed[..., 1])


@implements_for_reals(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, **rtol: Any) -> Value:
    """Return the pseudo-inverse."""
    return NotImplemented if hermitian else _pinv(_matrix("pinv", a), rcond=rcond, **rtol)


implements_for_reals(np.linalg.eigvalsh)(lambda a, UPLO="L": _eigh(_by_lower(a, UPLO))[..., 0, :])
implements_for_reals(np.linalg.svdvals)(lambda x: svd(x, compute_uv=False))

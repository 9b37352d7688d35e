"""cholesky, eigh, svd, slogdet and pinv.

A primitive has one output, so a decomposition packs its factors into one array, which the public
function cuts up again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Operand, Primitive, Rule, Value, builtin
from tinygrad_rl.ops.linalg import square_matrix
from tinygrad_rl.ops.operands import as_floats, value_of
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
    return np.tril(g) + np.tril(g.mT, -1)


def _cholesky_rule(g: Value, low: Value, a: Value) -> Value:
    inner = np.tril(low.mT @ np.tril(g)) * (1 - np.eye(a.shape[-1], dtype=g.dtype) / 2)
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


def _require_determined(tied: Value, turn: Value, overlap: Value, by_value: Value) -> None:
    """Refuse a gradient that needs to know how the vectors of equal values turn into each other.

    ``turn`` is the slope along such a turn, ``overlap`` is vectorsᵀ @ ∂L/∂vectors, and ``by_value``
    is ∂L/∂values. A result may depend on the equal values, or on the space that their vectors span.
    One that mixes the two, as V f(w) Vᵀ does, has a slope f′ that none of these three tells.
    """
    turn, overlap, by_value = map(value_of, (turn, overlap, by_value))
    small = float(np.finfo(turn.dtype).eps) ** 0.5
    floor, value_floor = small * _largest(overlap, 2), small * _largest(by_value, 1)[..., None]
    mine, other = by_value[..., None], by_value[..., None, :]
    own_overlap = abs(np.diagonal(overlap, 0, -2, -1))[..., None]
    unequal = abs(mine - other) > value_floor + small
    mixed = (abs(overlap) > floor) & (
        (abs(mine) > value_floor) | (own_overlap + own_overlap.mT <= floor)
    )
    lost = (abs(turn) > floor) | mixed | (unequal & ((floor > 0) | ((mine != 0) & (other != 0))))
    _refuse(tied & lost & ~np.eye(tied.shape[-1], dtype=bool))


def _vectors_rule(g: Value, y: Value, packed: Value, row: int, count: int) -> Value:
    """Pass on the gradient by the vectors, unless a 0 in it may hide a slope.

    Where f is 0 at a repeated value, V f(w) Vᵀ sends its vectors a gradient of 0, as if they were
    unused. Its slope f′ then shows only in ∂L/∂values, and not even there if two of the vectors
    are each 0 where the other is not, as those of a diagonal matrix are.
    """
    if not count or not g.size:
        return g
    by_vectors, packed = value_of(g)[..., :count], value_of(packed)[..., :count]
    values, eps = packed[..., row, :], float(np.finfo(g.dtype).eps)
    tied = _tied(values[..., None, :] - values[..., None], values)
    moved = (abs(by_vectors) > eps**0.5 * _largest(by_vectors, 2)).any(-2, keepdims=True)
    quiet = ~(tied & moved).any(-1, keepdims=True)
    is_vector = (np.arange(g.shape[-2]) != row)[:, None]
    zeros = ((abs(packed) <= 4 * eps) & is_vector).astype(g.dtype)
    apart = zeros.mT @ (1 - zeros) > 0
    _refuse(quiet & tied & apart & apart.mT)
    if g.shape[-2] > 2 * count + 1:  # a singular value of 0 ties with those a longer side lacks
        longer = (np.arange(g.shape[-2]) < row)[:, None] == (row > count)
        _refuse(quiet.mT & _tied(values[..., None, :], values) & (zeros > 0) & longer)
    return g


def _refuse(faults: Value, error: Exception | None = None) -> None:
    error = error or ArgumentError(
        "This gradient goes through the vectors of eigh or svd where values are repeated, or a "
        "singular value is 0. Those vectors are not unique, so they have no derivative. Use the "
        "values alone, or np.linalg.solve, pinv or cholesky, or add a little noise to the matrix."
    )
    valid = ~faults
    if isinstance(valid, Operand):
        valid._require(error)
    elif not valid.all():
        raise error


def _packed_eigh(a: Value) -> Value:
    """Return the eigenvalues as a row, above the matrix of eigenvectors."""
    values, vectors = np.linalg.eigh(a)
    return np.concatenate([values[..., None, :], vectors], -2)


def _eigh_factors(packed: Value) -> EighResult:
    vectors = _vectors(packed, row=0, count=packed.shape[-1])
    return EighResult(packed[..., 0, :], vectors[..., 1:, :])


def _eigh_rule(g: Value, y: Value, a: Value) -> Value:
    if not a.size:
        return a
    (w, v), by_w = _eigh_factors(y), g[..., 0, :]
    overlap, gaps = v.mT @ g[..., 1:, :], w[..., None, :] - w[..., None]
    turn, tied = (overlap - overlap.mT) / 2, _tied(gaps, w)
    _require_determined(tied, turn, overlap, by_w)
    return _onto_lower((v @ _over(turn, gaps, tied) + v * by_w[..., None, :]) @ v.mT)


def _packed_svd(a: Value, full: bool) -> Value:
    """Return U, the singular values as a row, and V, one above the other, padded with zeros."""
    u, s, vh = np.linalg.svd(a, full)
    m, n = a.shape[-2:]
    packed = np.zeros((*a.shape[:-2], m + 1 + n, max(m, n) if full else min(m, n)), u.dtype)
    packed[..., :m, : u.shape[-1]], packed[..., m, : s.shape[-1]] = u, s
    packed[..., m + 1 :, : vh.shape[-2]] = vh.mT
    return packed


def _svd_rule(g: Value, y: Value, a: Value, full: bool) -> Value:
    if not a.size:
        return a
    m, n = a.shape[-2:]
    factors = [
        (vectors[..., :m, :], x[..., m, : min(m, n)], vectors[..., m + 1 :, :])
        for x, vectors in ((y, _vectors(y, row=m, count=min(m, n))), (g, g))
    ]
    if m >= n:
        return _of_tall(*factors[0], *factors[1])
    return _of_tall(*factors[0][::-1], *factors[1][::-1]).mT


def _of_tall(all_u: Value, s: Value, v: Value, by_all_u: Value, by_s: Value, by_v: Value) -> Value:
    """Return the gradient by A = U diag(s) Vᵀ, which has no more columns than rows."""
    n = s.shape[-1]
    u, v, by_u, by_v = (x[..., :n] for x in (all_u, v, by_all_u, by_v))
    left, right, row = u.mT @ by_u, v.mT @ by_v, s[..., None, :]
    gaps, sums = row - row.mT, row + row.mT
    together, apart = left + right, left - right
    turn, twist = (together - together.mT) / 2, (apart - apart.mT) / 2
    tied, both_zero, zero = _tied(gaps, s), _tied(sums, s), _tied(row, s)
    size = abs(value_of(left)) + abs(value_of(right))
    _require_determined(tied, np.where(both_zero, abs(turn) + abs(twist), turn), size, by_s)
    share = u @ (_over(turn, gaps, tied) + _over(twist, sums, both_zero)) + u * by_s[..., None, :]
    if u.shape[-2] > n:  # U can also turn out of the space that it spans
        outward = by_u - u @ left
        floor = float(np.finfo(s.dtype).eps) ** 0.5 * _largest(value_of(by_all_u), 2)
        if all_u.shape[-1] > n:
            rest, by_rest = all_u[..., n:], by_all_u[..., n:]
            outward, among = (
                outward - rest @ (by_rest.mT @ u),
                value_of(rest).mT @ value_of(by_rest),
            )
            _refuse(abs(among - among.mT) > floor)
        is_mixed = (abs(value_of(by_s)) > 1e-6 * _largest(value_of(by_s), 1))[..., None, :] & (
            floor > 0
        )
        _refuse(zero & ((abs(value_of(outward)) > floor) | is_mixed))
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
#: The packed factors unchanged. Only what reads the vectors goes through it, so its rule knows
#: that they are in use. ``row`` is where the values are, and ``count`` is their number.
_vectors = builtin("vectors", lambda packed, row, count: packed, _vectors_rule, kind="linalg")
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
    _refuse(failed, np.linalg.LinAlgError("Matrix is not positive definite"))
    return low.mT if upper else low


@implements_for_reals(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    """Return the eigenvalues and eigenvectors of the symmetric matrix that has a's triangle."""
    if UPLO.upper() not in ("L", "U"):
        raise ArgumentError(f'UPLO must be "L" or "U", and got {UPLO!r}.')
    a = as_floats(square_matrix("eigh", a))
    return _eigh_factors(_eigh(a if UPLO.upper() == "L" else a.mT))


@implements_for_reals(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Return U, S and Vh, for which a = U diag(S) Vh."""
    if hermitian:
        return NotImplemented
    a, full = _matrix("svd", a), bool(full_matrices and compute_uv)
    packed, (m, n) = _svd(a, full=full), a.shape[-2:]
    s = packed[..., m, : min(m, n)]
    if not compute_uv:
        return s
    vectors = _vectors(packed, row=m, count=min(m, n))
    return SVDResult(vectors[..., :m, :m], s, vectors[..., m + 1 :, :n].mT)


@implements_for_reals(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    """Return the sign of the determinant, and the log of its size, which cannot overflow."""
    packed = _slogdet(as_floats(square_matrix("slogdet", a)))
    return SlogdetResult(packed[..., 0], packed[..., 1])


@implements_for_reals(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, **rtol: Any) -> Value:
    """Return the pseudo-inverse."""
    return NotImplemented if hermitian else _pinv(_matrix("pinv", a), rcond=rcond, **rtol)


implements_for_reals(np.linalg.eigvalsh)(lambda a, UPLO="L": eigh(a, UPLO).eigenvalues)
implements_for_reals(np.linalg.svdvals)(lambda x: svd(x, compute_uv=False))

"""What to write for a function of SciPy's or NumPy's that converts its arguments to arrays."""

import sys
from types import FrameType, FunctionType

_NORMAL = "nn.distributions.Normal(loc, scale) has log_prob, cdf and entropy"
#: By a function's name, or else by the start of its module's.
_INSTEAD = {
    "scipy.special.logsumexp": "Write tg.logsumexp(t, axis).",
    "scipy.special.softmax": "Write tg.softmax(t, axis).",
    "scipy.special.log_softmax": "Write tg.log_softmax(t, axis).",
    "scipy.special.softplus": "Write tg.softplus(t).",
    "scipy.stats.entropy": "Write nn.distributions.Categorical(t).entropy().",
    "scipy.stats.zscore": "Write (t - t.mean(0)) / t.std(0).",
    "scipy.stats": f"{_NORMAL}. Write other densities with np.log and scipy.special.gammaln.",
    "scipy.linalg": "Use np.linalg, which has solve, inv, cholesky, eigh, svd, slogdet and pinv.",
    "scipy.signal": "Use np.convolve, np.correlate or nn.Conv2d.",
    "scipy.integrate": "Use np.trapezoid, or step through time with tg.scan.",
    "scipy.interpolate": "Use np.interp.",
    "scipy.spatial": "Write np.linalg.norm(a[:, None] - b, axis=-1) for distances.",
    "np.r_ or np.c_": "Write np.hstack([a, b]) for np.r_, and np.column_stack([a, b]) for np.c_.",
}


def _public_name(frame: FrameType) -> str:
    """Return the name under which users call the function that a frame runs."""
    code, module = frame.f_code, frame.f_globals["__name__"]
    if code.co_qualname == "AxisConcatenator.__getitem__":
        return "np.r_ or np.c_"
    name = code.co_name
    for held in map(frame.f_locals.get, code.co_freevars):  # a decorator may convert first
        if (
            isinstance(held, FunctionType)
            and held.__qualname__[:1] != "_"
            and "<" not in held.__qualname__
        ):
            module, name = held.__module__, held.__name__
    return f"{'.'.join(module.split('.')[:2])}.{name}"


def detour() -> tuple[str, str] | None:
    """Return the library function that is converting a Tensor, and our way to write it."""
    names: list[str] = []
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("scipy.", "numpy.")):
        names.insert(0, _public_name(frame))  # the outermost is the one that the user called
        frame = frame.f_back
    keys = [*names, *(name.rpartition(".")[0] for name in names)]
    return next(((key, _INSTEAD[key]) for key in keys if key in _INSTEAD), None)

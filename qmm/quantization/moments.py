"""What is known of a layer's inputs, checked and made safe to divide by and to factor."""

import torch

from qmm.errors import FLOAT_DTYPES, check_finite, check_tensor

# A column that the calibration hardly lit may be lit in use. Both are shares of what a few massive columns cannot move.
_FLOOR = 0.5  # of the median column's mean square, added to every column's
_DAMPING = 0.1  # of each column's own mean square
_CEILING = 256  # times the median column's. A heavier column's error would push the light ones out of their range.
_CORRECTION = 0.5  # All of the least-squares correction would fit the calibration's noise too.
_SMALLEST = 2.0**-60  # of the largest importance, which keeps every weighted square inside fp32


def column_importance(w: torch.Tensor, importance: torch.Tensor | None, hessian: torch.Tensor | None) -> torch.Tensor:
    """fp32 [E, K], positive and at most about 1, from whichever is given. A weight that is no stack has an E of 1."""
    shape = (*w.shape[:-2], w.shape[-1])
    given = {"hessian": (hessian, (*shape, shape[-1])), "importance": (importance, shape)}
    for name, (value, wanted) in given.items():
        if value is not None:
            value = check_tensor(name, value, (*FLOAT_DTYPES, torch.float64), shape=wanted, device=w.device).detach()
            check_finite(name, value)
            squares = value.diagonal(dim1=-2, dim2=-1) if name == "hessian" else value
            if not w.is_meta and (squares < 0).any():
                what = "the diagonal of hessian" if name == "hessian" else name
                raise ValueError(f"{what} must hold mean squares, which are not negative, got {squares.min():.3g}")
    return _floored(squares.reshape(-1, shape[-1]))[0]


def _floored(squares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The squares in units of each expert's largest, and that unit. An expert that saw no token gets equal ones."""
    squares = squares.to(torch.promote_types(squares.dtype, torch.float32))
    top = squares.amax(-1, keepdim=True)
    top = torch.where(top > 0, top, 1)
    shares = (squares / top).float()
    median = torch.where(shares > 0, shares, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(1)
    return (shares + _FLOOR * median).clamp_min(_SMALLEST), top


def factor(hessian: torch.Tensor, ceiling: float = _CEILING) -> tuple[torch.Tensor, torch.Tensor]:
    """For [E, K, K]: the columns by rising importance, and the lower Cholesky factor of the damped Hessian so sorted.

    The Hessian is taken in units of its largest diagonal entry.
    """
    importance, top = _floored(hessian.diagonal(dim1=-2, dim2=-1))
    importance, order = importance.sort(stable=True)
    experts = torch.arange(len(hessian), device=hessian.device)[:, None, None]
    # Correlations are factored, so that no column's scale costs another its precision.
    sizes = importance.sqrt() * top.sqrt()
    matrix = hessian[experts, order[:, :, None], order[:, None, :]].to(sizes.dtype)
    matrix = matrix.div_(sizes[:, :, None]).div_(sizes[:, None, :]).float()
    for damping in (_DAMPING, 10 * _DAMPING):  # A Hessian that was rounded to 16 bits may need the second.
        matrix.diagonal(dim1=-2, dim2=-1).fill_(1 + damping)
        lower, failures = torch.linalg.cholesky_ex(matrix)
        if not failures.any():
            highest = importance.median(-1, keepdim=True).values * ceiling
            return order, lower.mul_(importance.minimum(highest).sqrt()[:, :, None])
    raise ValueError("hessian must be positive semidefinite, as x.T @ x is, got one that is far from it")


def corrected(w: torch.Tensor, hessian: torch.Tensor, drift: torch.Tensor) -> torch.Tensor:
    """`w` of [N, K], moved so that on inputs `x` that earlier layers spoilt it comes closer to `exact @ w.T`.

    `hessian` is `x.T @ x`, and `drift` is `w @ (exact - x).T @ x`.
    """
    (order,), (lower,) = factor(hessian[None], torch.inf)
    unit = hessian.diagonal().max().clamp_min(torch.finfo(torch.float32).tiny)
    step = torch.linalg.solve_triangular(lower.mT, drift[:, order].float().div_(unit), upper=True, left=False)
    step = torch.linalg.solve_triangular(lower, step, upper=False, left=False)
    moved = w.to(torch.float32, copy=True).index_add_(1, order, step, alpha=_CORRECTION)
    return moved.half() if w.dtype == torch.float16 else moved  # The dtype decides that of the scales.

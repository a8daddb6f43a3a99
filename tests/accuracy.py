"""How near a result must be to the oracle's, and failures that say where it is not."""

from typing import NamedTuple

import torch

from .storage import HALVES, PACKED

# Rounding the weights and the output to bfloat16 costs about 1.7e-3 each, or 2.3e-3 together.
# float16 has three more bits.
RELATIVE_L2 = {torch.bfloat16: 2.5e-3, torch.float16: 3.2e-4}
LSE_ABSOLUTE, LSE_RELATIVE = 1e-4, 2e-5

_OUT_AXES = ("request", "query", "head", "channel")
_LSE_AXES = ("request", "head", "query")
_SHOWN_RUNS = 12


def unit_roundoff(dtype):
    """The largest relative error of one rounding."""
    return torch.finfo(dtype).eps / 2


class Bounds(NamedTuple):
    unit: float  # of the roundings that may reach an output
    relative_l2: float
    lse_absolute: float = LSE_ABSOLUTE


_HALF = {dtype: Bounds(unit_roundoff(dtype), limit) for dtype, limit in RELATIVE_L2.items()}
# Over a quantised cache, a float16 query is promised what a bfloat16 one is.
_QUANTISED = _HALF[torch.bfloat16]
# A number times a float32 scale may be rounded to float16, which moves a score by about 4e-4.
# An error in lse is a relative error in the weight that a merge gives, so it has out's bound.
_ROUNDED_SCORES = _QUANTISED._replace(lse_absolute=_QUANTISED.relative_l2)
# FP8 tensor cores add in less than float32.
FP8_QUERY = _ROUNDED_SCORES


def bounds_for(q_dtype, *formats):
    """The bounds of a call with this query over caches of these formats."""
    if q_dtype.itemsize == 1:
        return FP8_QUERY
    if any(name in PACKED and PACKED[name].scales == "float32" for name in formats):
        return _ROUNDED_SCORES
    return _HALF[q_dtype] if HALVES.keys() >= set(formats) else _QUANTISED


def assert_matches(result, exact, lengths=None, *, normal=True, bounds=None):
    """Compares `(out, lse)` with the oracle's: by element, by row and as a whole.

    The last bound is an average over roundings, so holds only for `normal` inputs.
    """
    (out, lse), (exact_out, exact_lse) = result, exact
    assert out.shape == exact_out.shape
    unit, relative_l2, lse_absolute = bounds or _HALF[out.dtype]
    # The nearest subnormal number is up to half their spacing away, however small the value.
    finfo = torch.finfo(out.dtype)
    error = (out - exact_out).abs_().sub_(finfo.tiny * unit_roundoff(out.dtype)).clamp_(min=0)
    row_error, row_norm = error.norm(dim=-1, keepdim=True), exact_out.norm(dim=-1, keepdim=True)
    row_rms = row_norm * out.shape[-1] ** -0.5

    # Two roundings reach a row. That of the weights moves a channel in proportion to the
    # values, not to their mean, so a channel near zero is judged by its row's typical size.
    wrong = ~(error <= exact_out.abs().add_(3 * row_rms).mul_(2 * unit))
    problems = _describe("out", wrong, _OUT_AXES, out, exact_out, lengths)
    if not problems:
        limit = 2 * unit * row_norm
        problems = _describe(
            "row error", row_error > limit, _OUT_AXES[:3], row_error, limit, lengths
        )
    problems += _lse_problems(lse, exact_lse, lengths, lse_absolute)
    total_error, total = row_error.norm().item(), row_norm.norm().item()
    if normal and not total_error <= relative_l2 * total:
        relative = total_error / total if total else torch.inf
        problems.append(f"relative L2 error {relative:.3e}, limit {relative_l2:.1e}")
    _raise_if_any(problems)


def assert_max_logits(got, exact, bounds):
    _raise_if_any(_lse_problems(got, exact, None, bounds.lse_absolute, "max_logits"))


def assert_means(result, means, counts):
    """For a zero q: each row holds the mean of its `counts` tokens, and lse is ln(counts).

    Both are `[b]`, or `[b, s_q]`, or one number. A count of 0 stands for a row with no keys.
    """
    out, lse = result
    means, counts = (
        torch.as_tensor(value, dtype=torch.float64, device=out.device) for value in (means, counts)
    )
    means, counts = (x[:, None] if x.ndim == 1 else x for x in (means, counts))
    means = means.expand(out.shape[:2])[:, :, None, None].expand(out.shape)
    counts = counts.expand(out.shape[:2])[:, None].expand(-1, out.shape[2], -1)
    wrong = ~((out - means).abs() <= unit_roundoff(out.dtype) * means.abs())
    exact_lse = counts.log().masked_fill(counts == 0, torch.inf)
    _raise_if_any(_describe("out", wrong, _OUT_AXES, out, means) + _lse_problems(lse, exact_lse))


def assert_same_bits(result, other):
    problems = []
    for name, axes, got, want in zip(
        ("out", "lse"), (_OUT_AXES, _LSE_AXES), result, other, strict=True
    ):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        problems += _describe(f"bits of {name}", got != want, axes, got, want)
    _raise_if_any(problems)


def _lse_problems(lse, exact, lengths=None, absolute=LSE_ABSOLUTE, name="lse"):
    assert (lse.shape, lse.dtype) == (exact.shape, torch.float32)
    close = torch.isclose(lse.double(), exact, rtol=LSE_RELATIVE, atol=absolute)
    return _describe(name, ~close, _LSE_AXES, lse, exact, lengths)


def _raise_if_any(problems):
    __tracebackhide__ = True
    if problems:
        raise AssertionError("\n".join(problems))


def _describe(name, wrong, axes, got, want, lengths=None):
    """Lines that say where along each axis `wrong` is set; none if it is set nowhere."""
    if not wrong.any():
        return []
    nans = int((got.isnan() & wrong).sum())
    lines = [f"{name}: {int(wrong.sum())} of {wrong.numel()} wrong, {nans} of them NaN"]
    first = []
    for axis, label in enumerate(axes):
        indices = _set_along(wrong, axis)
        lines.append(f"  {label} ({len(indices)} of {wrong.shape[axis]}): {_runs(indices)}")
        if axis == 0 and lengths is not None:
            lines.append(f"  their lengths: {lengths[indices[:_SHOWN_RUNS]].tolist()}")
        first.append(_set_along(wrong[tuple(first)], 0)[0])
    start = (*first[:-1], slice(first[-1], first[-1] + 4))
    for label, values in ((f"from {first} got", got), ("expected", want)):
        lines.append(f"  {label} " + " ".join(f"{x:.6g}" for x in values[start].flatten().tolist()))
    return lines


def _set_along(mask, axis):
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1).nonzero()[:, 0].tolist()


def _runs(indices):
    """[0, 1, 2, 7] as "0-2, 7"."""
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    shown = [str(a) if a == b else f"{a}-{b}" for a, b in runs[:_SHOWN_RUNS]]
    return ", ".join(shown) + (f", ... {indices[-1]}" if len(runs) > _SHOWN_RUNS else "")

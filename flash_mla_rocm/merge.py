"""Merging results of attention over different keys into the result over all of them.

A state is an output and its log-sum-exp. One whose log-sum-exp is either infinity has no keys, and
its output is not read. A row with no keys in any state gets zeros and -inf.
"""

import torch
from torch import Tensor

from . import backends, checks, results
from .params import MergeParams, States
from .tracing import traceable

_AXES = ("tokens", "heads", "d")
_FLOAT32 = (torch.float32,)


@traceable(results.MERGED_PAIR)
def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    """FlashInfer's merge of two states: `v [tokens, heads, d]`, `s [tokens, heads]` in base 2."""
    first = _state("v_a", v_a, "s_a", s_a)
    second = _state("v_b", v_b, "s_b", s_b, like=v_a)
    v, s = v_a.new_empty(v_a.shape), s_a.new_empty(s_a.shape)
    run(MergeParams(first, second, v, s, base_2=True))
    return v, s


@traceable(results.MERGED)
def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """`merge_state` for any number: `v [tokens, states, heads, d]`, `s [tokens, states, heads]`."""
    axes = ("tokens", "states", "heads", "d")
    _check_output("v", v, axes, None)
    _check_lse("s", s, axes[:3], v.shape[:3], v)
    tokens, _, heads, d = v.shape
    out, lse = v.new_empty((tokens, heads, d)), s.new_empty((tokens, heads))
    run(MergeParams(*alone(States(v, s)), out, lse, base_2=True))
    return out, lse


@traceable(writes=["v", "s"])
def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """`merge_state` into `v` and `s`. Tokens where the bool `mask [tokens]` is False are kept."""
    first = _state("v", v, "s", s)
    second = _state("v_other", v_other, "s_other", s_other, like=v)
    _check_writable("v", v, v_other=v_other)
    _check_writable("s", s, s_other=s_other)
    if mask is not None:
        mask = checks.tensor("mask", mask, ("tokens",), (torch.bool,), v.device).contiguous()
        checks.shape("mask", mask, (len(v),))
    run(MergeParams(first, second, v, s, base_2=True, mask=mask))


@traceable(writes=["output", "output_lse"])
def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
) -> None:
    """vLLM's merge: outputs are `[tokens, heads, d]`, and each lse `[heads, tokens]` in base e.

    Writes `output`, and `output_lse` if it is given. Either may be one of the inputs.
    """
    _check_output("output", output, _AXES, None)
    first = _state("prefix_output", prefix_output, "prefix_lse", prefix_lse, output, True)
    second = _state("suffix_output", suffix_output, "suffix_lse", suffix_lse, output, True)
    if output_lse is None:
        output_lse = prefix_lse.new_empty(prefix_lse.shape)
    _check_lse("output_lse", output_lse, ("heads", "tokens"), prefix_lse.shape, output)
    _check_writable("output", output, prefix_output=prefix_output, suffix_output=suffix_output)
    _check_writable("output_lse", output_lse, prefix_lse=prefix_lse, suffix_lse=suffix_lse)
    run(MergeParams(first, second, output, output_lse.T))


def alone(states: States) -> tuple[States, States]:
    """The `first` and `second` of a merge whose states are all in one tensor."""
    return states, States(states.out[:, :0], states.lse[:, :0])


def run(params: MergeParams) -> None:
    if params.out.numel():
        backends.run(params)


def _state(
    name: str,
    out: Tensor,
    lse_name: str,
    lse: Tensor,
    like: Tensor | None = None,
    heads_first: bool = False,
) -> States:
    _check_output(name, out, _AXES, like)
    order = -1 if heads_first else 1
    _check_lse(lse_name, lse, _AXES[:2][::order], out.shape[:2][::order], out)
    return States(out[:, None], (lse.T if heads_first else lse)[:, None])


def _check_output(name: str, value: Tensor, axes: tuple[str, ...], like: Tensor | None) -> None:
    if like is None:
        checks.tensor(name, value, axes, checks.SOURCE_DTYPES)
    else:
        checks.shape(name, checks.tensor(name, value, axes, (like.dtype,), like.device), like.shape)
    checks.no_gradient(name, value)
    if not value.shape[-1]:
        raise ValueError(f"{name} must have at least 1 channel, got 0")


def _check_lse(
    name: str, value: Tensor, axes: tuple[str, ...], shape: tuple[int, ...], out: Tensor
) -> None:
    checks.shape(name, checks.tensor(name, value, axes, _FLOAT32, out.device), shape)
    checks.no_gradient(name, value)


def _check_writable(name: str, result: Tensor, **inputs: Tensor) -> None:
    """A row is read before it is written, so a result may be an input, but no other view of it."""
    checks.no_overlap(name, result)
    others = {key: each for key, each in inputs.items() if each.stride() != result.stride()}
    checks.apart(name, result, **others)

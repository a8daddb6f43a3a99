"""Merging results of attention over different keys."""

import math

import pytest
import torch

from flash_mla_rocm import merge_attn_states, merge_state, merge_state_in_place, merge_states
from flash_mla_rocm.merge import alone, run
from flash_mla_rocm.params import MergeParams, States

from .accuracy import unit_roundoff
from .cases import each
from .poison import poisoned_allocations

LN_2 = math.log(2)


def make_states(device, n, *, tokens=5, heads=3, d=128, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    v = torch.randn(tokens, n, heads, d, generator=generator).to(device, dtype)
    return v, 2 * torch.randn(tokens, n, heads, generator=generator).to(device)


def pair(v, s):
    return v[:, 0], s[:, 0], v[:, 1], s[:, 1]


def assert_merged(result, v, s, ln_base=LN_2):
    logs = (s.double() * ln_base).masked_fill(s.isinf(), -torch.inf)
    weighted = logs.softmax(1)[..., None] * v.double()
    exact = weighted.masked_fill(s.isinf()[..., None], 0).sum(1)
    assert (result[0].dtype, result[1].dtype) == (v.dtype, torch.float32)
    # One rounding, after sums in float32.
    torch.testing.assert_close(result[0].double(), exact, rtol=unit_roundoff(v.dtype), atol=2e-6)
    torch.testing.assert_close(
        result[1].double(), logs.logsumexp(1) / ln_base, rtol=1e-6, atol=2e-6
    )


@pytest.mark.parametrize(
    "dtype, d", [(torch.bfloat16, 128), (torch.float16, 512), (torch.float32, 100)], ids=str
)
def test_two_states(portable_backend, dtype, d):
    v, s = make_states(portable_backend.device, 2, dtype=dtype, d=d, tokens=47)
    with poisoned_allocations(v.device):
        assert_merged(merge_state(*pair(v, s)), v, s)


@each("n", [0, 1, 7])
def test_any_number_of_states(portable_backend, n):
    v, s = make_states(portable_backend.device, n)
    with poisoned_allocations(v.device):
        assert_merged(merge_states(v, s), v, s)


def test_each_call_has_its_own_base(portable_backend):
    """Two keys of value 0 and eight of value 1, all with a score of 0."""
    zeros = torch.zeros(1, 1, 16, device=portable_backend.device)
    two, eight = zeros[..., 0] + 2, zeros[..., 0] + 8
    v, s = merge_state(zeros, two.log2(), zeros + 1, eight.log2())
    out, lse = torch.empty_like(v), torch.empty_like(s)
    merge_attn_states(out, zeros, two.log(), zeros + 1, eight.log(), lse)
    torch.testing.assert_close([v, out], [zeros + 0.8] * 2)
    torch.testing.assert_close([s.exp2(), lse.exp()], [two + eight] * 2)


def test_a_state_without_keys_is_not_read(portable_backend):
    v, s = make_states(portable_backend.device, 2)
    s[0, 0], s[1, 1], s[2, 0], s[2, 1] = torch.inf, -torch.inf, torch.inf, -torch.inf
    v[s.isinf()] = torch.nan
    out, lse = merge_states(v, s)
    assert_merged((out, lse), v, s)
    assert torch.equal(out[0], v[0, 1]) and torch.equal(lse[1], s[1, 0])
    assert (out[2] == 0).all() and (lse[2] == -torch.inf).all()


def test_logs_far_from_zero_and_from_each_other(portable_backend):
    v, s = make_states(portable_backend.device, 2)
    s[0] += 5e4
    s[1] -= 5e4
    s[2, 0] = -5e4
    assert_merged(merge_states(v, s), v, s)


def test_nan_stays_in_its_row(portable_backend):
    v, s = make_states(portable_backend.device, 2)
    s[1, 0, 2] = torch.nan
    out, lse = merge_states(v, s)
    assert torch.equal(lse.isnan(), s.isnan().any(1))
    assert torch.equal(out.isnan(), lse.isnan()[..., None].expand_as(out))


@pytest.mark.parametrize("masked", [False, True])
def test_in_place(portable_backend, masked):
    v, s = make_states(portable_backend.device, 2)
    chosen = torch.tensor([True, not masked, True, True, not masked], device=v.device)
    new_v, new_s = v.clone(), s.clone()
    assert merge_state_in_place(*pair(new_v, new_s), chosen if masked else None) is None
    assert_merged((new_v[chosen, 0], new_s[chosen, 0]), v[chosen], s[chosen])
    for new, old in ((new_v, v), (new_s, s)):
        assert torch.equal(new[~chosen], old[~chosen]) and torch.equal(new[:, 1], old[:, 1])


def test_vllm_s_call_into_new_tensors_and_into_its_inputs(portable_backend):
    v, s = make_states(portable_backend.device, 2)
    s[0, 0] = s[1] = torch.inf
    prefix, suffix = ((v[:, i].clone(), s[:, i].T.contiguous()) for i in range(2))
    out = torch.full_like(prefix[0], torch.nan)
    merge_attn_states(out, *prefix, *suffix)
    merge_attn_states(suffix[0], *prefix, *suffix, output_lse=suffix[1])
    assert_merged((suffix[0], suffix[1].T), v, s, ln_base=1)
    assert torch.equal(out, suffix[0])


def test_a_sink_weighs_as_a_state_of_zeros(portable_backend):
    v, s = make_states(portable_backend.device, 2, dtype=torch.float32)
    s[0] = torch.inf
    sink = torch.tensor([0.5, -torch.inf, torch.inf], device=v.device)
    out, lse = torch.empty_like(v[:, 0]), torch.empty_like(s[:, 0])
    run(MergeParams(*alone(States(v, s)), out, lse, empty_lse=torch.inf, sink=sink))
    assert (out[0] == 0).all() and (lse[0] == torch.inf).all()
    plain, total = (s[1:].softmax(1)[..., None] * v[1:]).sum(1), s[1:].logsumexp(1)
    expected = plain * (total - sink).sigmoid()[..., None]
    torch.testing.assert_close([out[1:], lse[1:]], [expected, total])


def test_no_tokens(portable_backend):
    out, lse = merge_states(*make_states(portable_backend.device, 2, tokens=0))
    assert (out.shape, lse.shape) == ((0, 3, 128), (0, 3))


@pytest.mark.parametrize(
    "name, change, error",
    [
        ("v", lambda v: v.double(), TypeError),
        ("v", lambda v: v[:1].expand_as(v), ValueError),
        ("v", lambda v: v[..., :0], ValueError),
        ("s", lambda s: s.T, ValueError),
        ("v_other", lambda v: v.half(), TypeError),
        ("v_other", lambda v: v[:2], ValueError),
        ("v_other", lambda v: v.clone().requires_grad_(), ValueError),
        ("s_other", lambda s: None, TypeError),
        ("mask", lambda mask: mask[1:], ValueError),
        ("mask", lambda mask: mask.int(), TypeError),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(name, change, error):
    v, s = make_states("cpu", 2)
    before = v.clone(), s.clone()
    arguments = dict(zip(("v", "s", "v_other", "s_other"), pair(v, s), strict=True))
    arguments["mask"] = torch.ones(len(v), dtype=torch.bool)
    with pytest.raises(error, match=f"^{name} "):
        merge_state_in_place(**arguments | {name: change(arguments[name])})
    assert torch.equal(v, before[0]) and torch.equal(s, before[1])


def test_a_result_must_not_be_another_view_of_an_input():
    v_a, s_a, v_b, s_b = pair(*make_states("cpu", 2, tokens=3))
    with pytest.raises(ValueError, match="output must not share memory with prefix_output"):
        merge_attn_states(v_a.transpose(0, 1), v_a, s_a, v_b, s_b)

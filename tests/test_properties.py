"""Drawn calls agree with the oracle, however their tensors lie and whatever their plan holds."""

import torch
from hypothesis import strategies as st

from flash_mla_rocm import get_mla_metadata

from .any_call import CACHES, QUERIES, RESULTS
from .garbage import with_garbage
from .layouts import interleaved, moved, padded, swapped
from .strategies import draw_call, each_family, one

LAYOUTS = {
    "plain": None,
    "wide": interleaved(0),
    "padded": padded(1, 1, 2),
    "swapped": swapped(0, 1),
    "unaligned": padded(-1, 1, 2),
}
PLANS = ["fresh", "other_lengths", "garbage", "other_rows", "one_row"]


def layouts_of(name, tensor):
    if name in CACHES:  # a split format needs whole pages, and native kernels aligned tokens
        return ["plain", "wide"]
    if name in QUERIES | RESULTS or name in ("block_table", "indices", "extra_indices_in_kvcache"):
        return list(LAYOUTS)
    return ["plain", "wide"] if tensor.ndim == 1 else ["plain"]


def laid_out(call, draw):
    """The tensors in drawn layouts, and the lists perhaps as int64."""
    tensors = {}
    for name, tensor in call.tensors().items():
        if tensor.dtype is torch.int32 and draw(st.booleans(), f"{name} as int64"):
            tensor = tensor.long()
        layout = LAYOUTS[draw(one(*layouts_of(name, tensor)), name)]
        tensors[name] = moved(tensor, layout) if layout else tensor
    return tensors


def plan_for(call, draw):
    if "tile_scheduler_metadata" not in call.arguments:
        return {}
    kind, (b, s_q, h_q, _) = draw(one(*PLANS), "plan"), call.q.shape
    if kind == "fresh":
        return {}
    h_kv, is_sparse = call.arguments["k_cache"].shape[2], "indices" in call.arguments
    rows = 200 if kind == "other_rows" else h_q if is_sparse else s_q * h_q // h_kv
    lengths = draw(st.lists(st.integers(0, 400), min_size=b, max_size=b), "planned lengths")
    plan, num_splits = get_mla_metadata(torch.tensor(lengths, device=call.q.device), rows, h_kv)
    if kind == "garbage":
        seed = draw(st.integers(0, 999), "seed")
        plan, num_splits = with_garbage(plan, seed, 0.2), with_garbage(num_splits, seed)
    plan = plan[:1] if kind == "one_row" else plan
    return {"tile_scheduler_metadata": plan, "num_splits": num_splits}


@each_family
def test_a_drawn_call(sweep_backend, examples, family):
    @examples(sweep_backend)
    def run(draw):
        call = draw_call(draw, family, sweep_backend)
        call.check(call.decode(**laid_out(call, draw) | plan_for(call, draw)))

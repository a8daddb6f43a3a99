"""Hygon's paged attention."""

from torch import Tensor

from .. import checks
from ..caches import Declared
from ..params import Scoring
from ..tracing import traceable
from . import call
from .layouts import HND, TRANSPOSED, Given, with_scale


@traceable(writes=["out"])
def paged_attention(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    scale: float | None,
    block_tables: Tensor,
    seq_lens: Tensor,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str | None = "auto",
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    max_seq_len: int = 0,
    s_aux: Tensor | None = None,
    layout: int = 0,
    window_left: int = -1,
    window_right: int = -1,
    causal: bool = True,
    *,
    enable_batch_invariant: bool = False,
) -> None:
    """Decodes `s_q` tokens of each request into `out`.

    Args:
        out, query: 16-bit `[b, s_q, h_q, d_v]` and `[b, s_q, h_q, d]`.
        key_cache: `[pages, h_kv, page_size, d]`, of the query's dtype or 8-bit.
        value_cache: `[pages, h_kv, d_v, page_size]`, likewise.
        scale: the softmax scale; `d ** -0.5` if None.
        block_tables, seq_lens: `[b, max_pages]` page ids, and `[b]` lengths with the new tokens.
        alibi_slopes: `[h_q]`. A logit loses the slope times the key's distance from the query.
        kv_cache_dtype: an unpacked format of docs/formats.md. `"auto"` and `""` follow the dtype.
        q_scale, k_scale, v_scale: multiply the numbers in the query, keys and values. Each is one
            number; the last two may be `[h_kv]`.
        max_seq_len: unused.
        s_aux: `[h_q]` sink logits.
        layout: must be 0.
        window_left, window_right: how many keys a query sees on each side of itself; -1 is all.
        causal: hides the keys after a query, whatever `window_right` is.
        enable_batch_invariant: gives a request the same bits in any batch.
    """
    if checks.integer("layout", layout) != 0:
        raise ValueError(f"layout must be 0, the only one with a known meaning, got {layout}")
    queries = call.queries("query", query, ("b", "s_q", "h_q", "d"))
    h_q, d = query.shape[2:]
    device = query.device
    word = None if kv_cache_dtype in ("", "auto") else kv_cache_dtype
    keys, values = call.attended(
        queries,
        Given("key_cache", key_cache, HND),
        Given("value_cache", value_cache, TRANSPOSED),
        Declared("kv_cache_dtype", word),
    )
    kv = with_scale(keys, "k_scale", k_scale), with_scale(values, "v_scale", v_scale)
    table = call.block_table(queries, keys, block_tables, "seq_lens", seq_lens)
    right = call.window("window_right", window_right)
    scoring = Scoring(
        checks.softmax_scale("scale", scale, d),
        checks.scale("q_scale", q_scale, 1, device),
        slopes=checks.per_head("alibi_slopes", alibi_slopes, h_q, device),
        left=call.window("window_left", window_left),
        right=0 if checks.flag("causal", causal) else right,
        sink=checks.per_head("s_aux", s_aux, h_q, device),
    )
    if out is None:
        raise TypeError("out must be a tensor [b, s_q, h_q, d_v], got None: nothing is returned")
    out = call.output("out", out, queries, kv, query.dtype)
    split = not checks.flag("enable_batch_invariant", enable_batch_invariant)
    call.attend(queries, kv, table, scoring, out, split=split)

"""The checked, normalised calls that adapters hand to backends.

csrc/params.h mirrors those that have native kernels.

All tensors of one struct are on one device. Any stride may occur unless a field says otherwise.
"""

from typing import NamedTuple

from torch import Tensor

from .formats import Cache, Pages
from .memo import Memo
from .variant import Variant

TILE_TOKENS = 64  # the unit in which a plan shares out a request
BLOCK_ROWS = 64  # query rows of one cache head that a plan expects one processor to take
PLAN_COLUMNS = 8


class Sharing(NamedTuple):
    """How a batch is cut into parts of equal cost (docs/architecture.md, "The plan")."""

    parts: int
    request_cost: int  # what starting and finishing a request costs, in tiles


def sharing(rows: int, cache_heads: int, processors: int) -> Sharing:
    """The cut for `rows` query rows per cache head, such that every processor gets one part."""
    blocks = max(cache_heads * -(-rows // BLOCK_ROWS), 1)
    return Sharing(max(processors // blocks, 1), 1 if rows <= BLOCK_ROWS // 2 else 2)


class Cutting(NamedTuple):
    """How a batch-invariant call cuts a request into equal pieces (invariance.py).

    It comes with no plan and a `split` of False. Lengths count tiles.
    """

    shortest: int  # a request is cut no finer than this needs, ...
    longest: int  # ... and at least as finely as this does
    wanted: int  # pieces, as far as those two allow
    most: int  # pieces, whatever they say

    def pieces(self, tiles: int) -> int:
        count = max(-(-tiles // self.longest), min(-(-tiles // self.shortest), self.wanted))
        return min(count, self.most)


class ScheduleParams(NamedTuple):
    lengths: Tensor  # int32 [b], contiguous
    sharing: Sharing
    plan: Tensor  # result: int32 [parts, 8], contiguous
    num_splits: Tensor  # result: int32 [b + 1], contiguous

    @property
    def device_tensor(self) -> Tensor:
        return self.plan


class Ragged(NamedTuple):
    """Requests that lie end to end, in the one batch entry of q, out, lse and block_table.

    Request `r` has the query tokens from `query_starts[r]` to `query_starts[r + 1]`, and likewise
    its pages. Its length is `(its pages - 1) * page_size + lengths[r]`, or 0 if it has no page.
    Query tokens of no request are not written. Offsets that fall or leave their tensor, more than
    `max_queries` queries, and a last page of more than `page_size` tokens are the caller's error.
    """

    query_starts: Tensor  # int32 [b + 1], contiguous
    max_queries: int  # the `s_q` from which the grid and `sharing` follow
    page_starts: Tensor  # int32 [b + 1], contiguous


class MlaDecodeParams(NamedTuple):
    """Dense decode. A token's value is the first `d_v` channels of its key.

    q is 16-bit, of the cache's dtype if that is 16-bit too; or e4m3fn or e4m3fnuz, over a plain
    cache of the same encoding. `out` is 16-bit, of q's dtype if that is. A packed cache has
    `d_v` = 512 and no scales. A score is `scale * q_scale * k_scale * q.k`, then capped; `k_scale`
    multiplies the output too.
    """

    q: Tensor  # [b, s_q, h_q, d], or [b, s_q, h_q, d_v] beside a q_pe
    q_pe: Tensor | None  # [b, s_q, h_q, d - d_v], of q's dtype
    cache: Cache
    block_table: Tensor  # int32 [b, max_pages]
    lengths: Tensor  # int32 [b], contiguous
    scale: float
    causal: bool
    sharing: Sharing
    plan: Tensor | None  # int32 [sharing.parts, 8], contiguous; its contents may be anything
    split: bool  # False: a request is never shared between parts
    out: Tensor  # result: [b, s_q, h_q, d_v], not empty
    lse: Tensor  # result: float32 [b, h_q, s_q]; base e, +inf for a row with no keys
    q_scale: Tensor | None = None  # float32 [1] or [b], contiguous; of any sign
    k_scale: Tensor | None = None  # likewise
    logit_cap: float = 0.0  # if positive, a score s becomes logit_cap * tanh(s / logit_cap)
    ragged: Ragged | None = None  # if given, there is no plan
    cutting: Cutting | None = None  # never beside `ragged`

    @property
    def device_tensor(self) -> Tensor:
        return self.out

    def q_parts(self) -> tuple[Tensor, Tensor]:
        """Views of the query channels that meet the value, and of the rest (perhaps none)."""
        if self.q_pe is not None:
            return self.q, self.q_pe
        d_v = self.out.shape[3]
        return self.q[..., :d_v], self.q[..., d_v:]


class Selection(NamedTuple):
    """Lists of slots in a cache that is packed (then `d_v` = 512) or has q's 16-bit dtype.

    A slot outside the cache is skipped. `topk` may be 0, and the cache may have no pages.
    """

    cache: Cache
    indices: Tensor  # int32: decode [b, s_q, topk], prefill [s_q, h_kv, topk]
    lengths: Tensor | None  # int32, contiguous: decode [b], prefill [s_q]; to clamp to 0..topk


class SparseDecodeParams(NamedTuple):
    """Sparse decode, over caches of one head.

    To the plan, query token `i` of batch entry `r` is request `r * s_q + i`, of `h_q` rows. Its
    length is the sum of its selections' clamped lengths: the main tokens, then the extra ones.
    """

    q: Tensor  # 16-bit [b, s_q, h_q, d]
    selections: tuple[Selection, ...]  # the main one, and perhaps the extra one
    sink: Tensor | None  # float32 [h_q], contiguous; out *= 1 / (1 + exp(sink - lse))
    scale: float
    sharing: Sharing
    plan: Tensor | None  # as for dense decode
    split: bool
    out: Tensor  # result: [b, s_q, h_q, d_v] of q's dtype, not empty
    lse: Tensor  # result: float32 [b, h_q, s_q]; base e, without the sink, +inf for no keys
    cutting: Cutting | None = None

    @property
    def device_tensor(self) -> Tensor:
        return self.out


class SparsePrefillParams(NamedTuple):
    """Sparse prefill, always batch-invariant. A cache without pages has a page size of 1."""

    q: Tensor  # 16-bit [s_q, h_q, d]
    selection: Selection
    sink: Tensor | None  # as for sparse decode
    scale: float
    out: Tensor  # result: [s_q, h_q, d_v] of q's dtype, not empty
    max_logits: Tensor  # result: float32 [s_q, h_q], contiguous; the top score, -inf for no keys
    lse: Tensor  # result: float32 [s_q, h_q], contiguous; base e, without the sink, or +inf

    @property
    def device_tensor(self) -> Tensor:
        return self.out


class PageTable(NamedTuple):
    """The pages of each request: a row of `ids`, or with `starts` a stretch of its only row.

    The tokens of a negative page id are skipped. These are the caller's error: a live id past the
    cache, a length that is negative or beyond the request's pages, and `starts` that fall or leave
    `ids`. Without `ids`, entry `i` is page `i`. `ids` and `lengths` are None only beside `starts`.
    """

    ids: Tensor | None  # int32 [b, max_pages], or [1, entries]; there may be no columns
    starts: Tensor | None  # int32 [b + 1], contiguous
    lengths: Tensor | None  # int32 [b], contiguous, in tokens; None: every page is full


class Scoring(NamedTuple):
    """What happens to `q.k`, in this order. Query `i` has position `p = length - queries + i`."""

    scale: float  # of any sign
    q_scale: Tensor | None = None  # float32 [1]; multiplies `scale`
    cap: float = 0.0  # if positive, a logit s becomes cap * tanh(s / cap)
    slopes: Tensor | None = None  # float32 [h_q], contiguous; key j gains -slope * |p - j|
    variant: Variant | None = None  # its tensors are on the call's device
    left: int = -1  # unless -1, keys before p - left are hidden; at most 2 ** 30
    right: int = -1  # likewise keys after p + right: 0 is causal
    sink: Tensor | None = None  # float32 [h_q], contiguous; out *= 1 / (1 + exp(sink - lse))


class PagedAttentionParams(NamedTuple):
    """Attention over separate keys and values, for any mix of prefill and decode.

    `keys` and `values` agree in pages, page size, heads and format; a 16-bit format is q's dtype.
    Their widths are 1 to 256 and may differ. Either may have a scale, whatever the format.

    With `query_starts`, requests lie end to end in the one batch entry of q, out and lse, and
    tokens of no request are not written. Offsets that fall or leave q, and more than `max_queries`
    queries, are the caller's error. There is no plan: a backend shares the work out from the
    offsets and lengths as they are on the device, and may keep what it finds in `memo`.
    """

    q: Tensor  # 16-bit [b, s_q, h_q, d], or [1, tokens, h_q, d]
    query_starts: Tensor | None  # int32 [b + 1], contiguous; b is at least 1
    max_queries: int  # s_q, or a bound from 1 to tokens
    keys: Pages
    values: Pages
    table: PageTable
    scoring: Scoring
    split: bool  # False: a row's bits do not depend on the other requests
    out: Tensor  # result: [b, s_q, h_q, d_v], of either 16-bit dtype, not empty
    lse: Tensor  # result: float32 [b, h_q, s_q]; base e, without the sink, +inf for no keys
    base_2: bool = False  # lse is then base 2, -inf for no keys, and undefined outside requests
    cutting: Cutting | None = None  # of the keys that a request sees, if it has few query rows
    longest: int = 0  # unless 0, the tokens to expect in a request at most; only speed follows it
    memo: Memo | None = None

    @property
    def device_tensor(self) -> Tensor:
        return self.out

    @property
    def requests(self) -> int:
        return len(self.q) if self.query_starts is None else len(self.query_starts) - 1


class WriteCacheParams(NamedTuple):
    """Stores tokens in a cache of one head. A slot outside the cache is skipped.

    A token's channels are those of `source` and then those of `source_pe`; they may be cut
    anywhere. A plain 8-bit cache gets `channel / scale` in float32, saturated and rounded. A NaN
    reads back as NaN (in int8, as 0); in a packed format, the rest of its group is undefined.
    """

    source: Tensor  # 16-bit or float32 [n, m, channels], not empty; [i, j] is token i * m + j
    source_pe: Tensor | None  # [n, m, the other channels], of the same dtype
    slots: Tensor | None  # int32 or int64 [n * m], contiguous; None: token t goes to slot t
    scale: Tensor | None  # float32 [1], only for a plain 8-bit cache; None is 1
    cache: Cache  # result; not empty

    @property
    def device_tensor(self) -> Tensor:
        return self.cache.data


class WritePagesParams(NamedTuple):
    """Stores tokens' keys and values. A slot outside the cache is skipped.

    `keys` and `values` agree in pages, page size, heads and format, and are not empty. A 16-bit
    cache has no scales. An 8-bit one gets `channel / scale` as in `WriteCacheParams`.

    With `find_scales` both scales are results too: for each token and head, the float32 quotient
    `amax / format.number.largest`, or 1 where that is 0. A NaN channel does not count in `amax`.
    """

    key: Tensor  # 16-bit or float32 [tokens, h_kv, d], not empty
    value: Tensor  # [tokens, h_kv, d_v], of the same dtype
    slots: Tensor  # int32 or int64 [tokens], contiguous
    keys: Pages  # result
    values: Pages  # result
    find_scales: bool = False

    @property
    def device_tensor(self) -> Tensor:
        return self.keys.data


class ReadCacheParams(NamedTuple):
    """Dequantises a whole packed cache of one head."""

    cache: Cache
    out: Tensor  # result: bfloat16 [pages, page_size, 1, channels], contiguous, not empty

    @property
    def device_tensor(self) -> Tensor:
        return self.out


class TopkToSlotsParams(NamedTuple):
    """Position `p` of request `r` is slot `block_table[r, p // page_size] * page_size + place`.

    A position outside the table, a negative page id and a slot beyond int32 all give -1.
    """

    positions: Tensor  # int32 [b, s_q, topk]
    block_table: Tensor  # int32 [b, max_pages]; max_pages may be 0
    page_size: int
    out: Tensor  # result: int32 [b, s_q, topk], contiguous, not empty

    @property
    def device_tensor(self) -> Tensor:
        return self.out


class States(NamedTuple):
    """`n` results of attention, each over other keys. `n` may be 0.

    A state whose `lse` is either infinity has no keys, and its `out` may hold anything.
    """

    out: Tensor  # 16-bit or float32 [tokens, n, heads, d]
    lse: Tensor  # float32 [tokens, n, heads]


class MergeParams(NamedTuple):
    """Merges the states of `first` and `second`. A result may be the very view of one state."""

    first: States
    second: States
    out: Tensor  # result: [tokens, heads, d] of the states' dtype, not empty
    lse: Tensor  # result: float32 [tokens, heads], without the sink
    base_2: bool = False  # of every log, the sink included
    empty_lse: float = float("-inf")  # for a row with no keys, whose output is zero
    sink: Tensor | None = None  # float32 [heads], contiguous; weighs as a state of zeros
    mask: Tensor | None = None  # bool [tokens], contiguous; where False, nothing is written

    @property
    def device_tensor(self) -> Tensor:
        return self.out


# The calls around attention. They have no native kernels, and need none.
HelperParams = (
    WriteCacheParams | WritePagesParams | ReadCacheParams | TopkToSlotsParams | MergeParams
)
Params = (
    ScheduleParams
    | MlaDecodeParams
    | SparseDecodeParams
    | SparsePrefillParams
    | PagedAttentionParams
    | HelperParams
)

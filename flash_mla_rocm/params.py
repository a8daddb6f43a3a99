"""The checked, normalised calls that adapters hand to backends. csrc/params.h mirrors them.

All tensors of one struct are on one device. Any stride may occur unless a field says otherwise.
"""

from typing import NamedTuple

from torch import Tensor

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


class ScheduleParams(NamedTuple):
    lengths: Tensor  # int32 [b], contiguous
    sharing: Sharing
    plan: Tensor  # result: int32 [parts, 8], contiguous
    num_splits: Tensor  # result: int32 [b + 1], contiguous

    @property
    def device_tensor(self) -> Tensor:
        return self.plan


class MlaDecodeParams(NamedTuple):
    """Dense decode. A token's value is the first `d_v` channels of its key."""

    q: Tensor  # [b, s_q, h_q, d], or [b, s_q, h_q, d_v] beside a q_pe
    q_pe: Tensor | None  # [b, s_q, h_q, d - d_v]
    cache: Tensor  # [pages, page_size, h_kv, d]
    block_table: Tensor  # int32 [b, max_pages]
    lengths: Tensor  # int32 [b], contiguous
    scale: float
    causal: bool
    sharing: Sharing
    plan: Tensor | None  # int32 [sharing.parts, 8], contiguous; its contents may be anything
    split: bool  # False: a request is never shared between parts
    out: Tensor  # result: [b, s_q, h_q, d_v], not empty
    lse: Tensor  # result: float32 [b, h_q, s_q], contiguous; base e, +inf for a row with no keys

    @property
    def device_tensor(self) -> Tensor:
        return self.out

    def q_parts(self) -> tuple[Tensor, Tensor]:
        """Views of the query channels that meet the value, and of the rest (perhaps none)."""
        if self.q_pe is not None:
            return self.q, self.q_pe
        d_v = self.out.shape[3]
        return self.q[..., :d_v], self.q[..., d_v:]


Params = ScheduleParams | MlaDecodeParams

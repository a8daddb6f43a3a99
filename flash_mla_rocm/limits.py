"""The largest sizes that a call may have (docs/limits.md). Within them, counts fit 32 bits."""

from typing import NamedTuple

from torch import Tensor


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, name: str, count: int) -> None:
        if count > self.most:
            raise ValueError(
                f"{name} has {count:,} {self.unit}, more than the limit of {self.most:,}"
            )


REQUESTS = Limit(2**24, "requests")
QUERY_TOKENS = Limit(2**24, "query tokens")
HEADS = Limit(4096, "heads")
ROWS = Limit(2**30, "query rows (tokens times heads)")
LENGTH = Limit(2**30, "tokens for one request")
TOPK = Limit(2**24, "entries for one query token")
SLOTS = Limit(2**31 - 1, "slots")


def check_queries(name: str, q: Tensor) -> None:
    """Takes `[b, s_q, h_q, d]` or `[tokens, h_q, d]`."""
    sizes = q.shape
    tokens, heads = sizes[0] * (sizes[1] if len(sizes) == 4 else 1), sizes[-2]
    QUERY_TOKENS.check(name, tokens)
    HEADS.check(name, heads)
    ROWS.check(name, tokens * heads)

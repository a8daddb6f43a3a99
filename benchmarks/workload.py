"""What every kind of case provides, and the parts of the method that they share."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flash_mla_rocm.device import hardware

from .peers import Peers

D, D_V = 576, 512
DTYPE = torch.bfloat16
SCALE = 192**-0.5
SHORTEST_DRAW = 8
COLD_BYTES = 400_000_000  # the layers' caches together: several times any L2
PLAIN_TOKENS = 2**18  # what plain PyTorch gathers at once, padding included: 300 MB
# FlashMLA's planner keeps 20 bytes a request in 227 KiB of shared memory, and exits beyond that.
FLASH_MLA_BATCH = 11_000

# One call for each layer, already planned. Each returns its output, request by request on axis 0.
Calls = Sequence[Callable[[], Tensor]]


class Unsupported(Exception):
    """A peer cannot run a case. Raised before calling it, since some exit the process instead."""


def require_hopper(device: torch.device) -> None:
    if device.type == "cuda" and hardware(device).arch != "sm90":
        raise Unsupported("needs a Hopper GPU")


def require_mi300(device: torch.device) -> None:
    if device.type == "cuda" and hardware(device).arch not in ("gfx942", "gfx950"):
        raise Unsupported("needs a gfx942 or gfx950 GPU")


def as_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The dtype that engines use for this one there: gfx942 has an FP8 of its own."""
    fnuz = dtype == torch.float8_e4m3fn and hardware(device).arch == "gfx942"
    return torch.float8_e4m3fnuz if fnuz else dtype


def require_plannable(batch: int, most: int) -> None:
    if batch > most:
        raise Unsupported(f"cannot plan more than {most:,} requests")


class Rival(NamedTuple):
    """One way to run a peer. The fastest of a peer's settings counts."""

    peer: str
    setting: str
    prepare: Callable[[], Calls]

    @property
    def name(self) -> str:
        return f"{self.peer} {self.setting}".strip()


class Cost(NamedTuple):
    """The least that one call must do."""

    bytes: int
    operations: int
    precision: str  # of the matrix products: a key of ceilings.PRODUCTS


@dataclass(frozen=True)
class Lengths:
    """`4096` is that length for all, `~4096` is normal, and `skew 4096` has one long request."""

    mean: int
    spread: str = ""

    @classmethod
    def parse(cls, text: str) -> "Lengths":
        match = re.fullmatch(r"(~|skew)?\s*([1-9]\d*)", text)
        if not match:
            raise ValueError(f"len must look like 4096, ~4096 or skew 4096, got {text!r}")
        return cls(int(match[2]), match[1] or "")

    def __str__(self) -> str:
        return f"skew {self.mean}" if self.spread == "skew" else f"{self.spread}{self.mean}"

    def draw(self, batch: int) -> list[int]:
        n = self.mean
        if not self.spread:
            return [n] * batch
        source = random.Random(batch * 31 + n)
        if self.spread == "~":
            drawn = [source.normalvariate(n, n / 2) for _ in range(batch)]
        else:
            drawn = [64 * n, *(source.expovariate(1 / n) for _ in range(batch - 1))]
        return [max(int(length), SHORTEST_DRAW) for length in drawn]


class Workload(Protocol):
    """The inputs of a case on a device, shared by all contenders."""

    error_bar: float  # the relative L2 error against float64 that we must stay within
    flash_mla_error_ratio: float | None  # if set and FlashMLA runs, the bar is this x its error
    agreement: float  # outputs further apart than this, in relative L2, are different answers

    def ours(self) -> Calls: ...

    def rivals(self, peers: Peers) -> list[Rival]:
        """The peers found that offer this kind of call."""

    def plain(self) -> Calls:
        """The same call as one would write it in PyTorch."""

    def exact(self) -> tuple[list[int], Tensor]:
        """A few requests, and their float64 outputs for the last layer."""


class Case(Protocol):
    """A shape. `str(case)` is its label."""

    @property
    def batch(self) -> int: ...

    @property
    def lengths(self) -> Lengths: ...

    def resized(self, batch: int, length: int) -> "Case": ...

    def cost(self) -> Cost: ...

    def build(self, device: torch.device, layers: int | None = None) -> Workload:
        """Makes the inputs on `device`, by default with enough layers to keep L2 cold."""


def cold_layers(cache_bytes: int) -> int:
    return min(max(-(-COLD_BYTES // cache_bytes), 2), 48)


def shuffled_pages(
    lengths: Tensor, page_size: int, generator: torch.Generator
) -> tuple[Tensor, int]:
    """A block table that uses each page once, and the number of pages. Spare entries are 0."""
    counts = (lengths[:, None].long() + page_size - 1) // page_size
    live = torch.arange(int(counts.max()), device=lengths.device) < counts
    pages = int(counts.sum())
    table = torch.zeros(live.shape, dtype=torch.int32, device=lengths.device)
    table[live] = torch.randperm(pages, generator=generator, device=lengths.device).int()
    return table, pages

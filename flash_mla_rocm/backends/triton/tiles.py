"""Tiles and grids, as pure functions of shapes and the architecture.

Neither depends on the batch size or the lengths, so those never compile a kernel, and a request
that is not split gets the same bits in any batch.
"""

import math
from functools import lru_cache
from typing import NamedTuple

SCRATCH_BYTES_PER_PROCESSOR = 512 * 1024
CHUNK = 32  # channels that the combine takes together: 128 bytes of float32
RECORD_FIELDS = 5  # int32 values that describe a piece of a split request
_BAND = 128  # the most channels of a latent in one product; a float32 scale has as many
_MIN_DOT = 16  # the shortest axis that tl.dot takes
_KIB = 1024


class Tiles(NamedTuple):
    rows: int  # query rows of a program
    tokens: int  # tokens of a step of its loop; divides TILE_TOKENS
    warps: int
    stages: int
    programs: int  # how many to launch for each processor
    combine_chunks: int = 256  # chunks that a step of the combine reads
    fenced: bool = False  # widened keys pass through shared memory; for NVIDIA only


class Keys(NamedTuple):
    """As much about a call's keys as decides its tiles."""

    d: int
    d_v: int
    coded: bool = False  # 8-bit or packed
    page_size: int = 1  # of the runs of tokens that are known to lie together
    seam: int = 0  # a packed token's code changes only at a multiple of this channel


_SMALLEST = Tiles(16, 16, 4, 1, 2)


class _Target(NamedTuple):
    shared_bytes: int  # the most that one program may use
    tiles: tuple[Tiles, ...]  # best first; the last takes the least
    coded_tiles: tuple[Tiles, ...] = (_SMALLEST,)  # these tokens pass through registers
    queries_in_registers: bool = False


# These use all 255 registers of a thread, so an SM holds 8 warps: two programs, or one.
_AMPERE = (Tiles(32, 64, 8, 3, 1), Tiles(32, 32, 8, 3, 1), Tiles(16, 32, 4, 3, 2), _SMALLEST)
_HOPPER = (Tiles(64, 32, 8, 3, 1, 512), *_AMPERE)
_CDNA = (Tiles(16, 32, 4, 1, 2), _SMALLEST)
_NVIDIA_CODED = tuple(
    Tiles(*sizes, fenced=True)
    for sizes in ((32, 32, 8, 2, 1), (16, 32, 4, 2, 2), (16, 16, 4, 2, 2), (16, 16, 4, 1, 2))
)
_HOPPER_CODED = (Tiles(64, 64, 8, 2, 1, 512), *_NVIDIA_CODED)
# Faster there than the general choice, for keys of up to _USUAL_WIDTH channels. By rows, the kind
# of key, and how many ids a step has. With several ids to a step of plain tokens, longer steps or
# more programs gain more than overlapping a step with its loads does.
_HOPPER_TUNED = {
    (64, "plain", "several"): Tiles(64, 64, 8, 3, 1, 512),
    (64, "plain", "all"): Tiles(64, 64, 8, 3, 1, 512),
    (16, "plain", "several"): Tiles(16, 64, 4, 3, 2),
    (16, "plain", "all"): Tiles(16, 32, 2, 3, 4),
    (64, "8-bit", "one"): Tiles(64, 64, 8, 3, 1, 512),
    (64, "packed", "all"): Tiles(64, 64, 8, 2, 1, 512),
    (16, "packed", "all"): Tiles(16, 32, 4, 5, 2, fenced=True),
}
_USUAL_WIDTH = 576
# The interpreter pays for each operation and each program, whatever their size.
_INTERPRETED = tuple(Tiles(rows, 64, 4, 1, 1, 4096) for rows in (64, 32, 16))
_TARGETS = {
    "sm80": _Target(163 * _KIB, _AMPERE, _NVIDIA_CODED),
    "sm90": _Target(227 * _KIB, _HOPPER, _HOPPER_CODED),
    "sm100": _Target(227 * _KIB, _AMPERE, _NVIDIA_CODED),
    "gfx90a": _Target(64 * _KIB, _CDNA, queries_in_registers=True),
    "gfx942": _Target(64 * _KIB, _CDNA, queries_in_registers=True),
    "gfx950": _Target(160 * _KIB, _CDNA, queries_in_registers=True),
    "cpu": _Target(2**30, _INTERPRETED, _INTERPRETED),
}
# sm86, sm89 and sm120 have the least shared memory since sm80.
_OTHER_NVIDIA = _Target(99 * _KIB, _AMPERE, _NVIDIA_CODED)
# A wave has half the lanes and half the registers of CDNA's. MLA spills, but less in eight waves.
_RDNA_TILES = (Tiles(16, 16, 8, 1, 2),)
_RDNA = _Target(64 * _KIB, _RDNA_TILES, _RDNA_TILES)
_OTHER = _Target(64 * _KIB, (_SMALLEST,))


def _target(arch: str) -> _Target:
    if arch.startswith(("gfx11", "gfx120")):
        return _RDNA
    modern_nvidia = arch.startswith("sm") and int(arch[2:]) >= 80
    return _TARGETS.get(arch, _OTHER_NVIDIA if modern_nvidia else _OTHER)


def shared_bytes_limit(arch: str) -> int:
    return _target(arch).shared_bytes


def widens_fp8(arch: str) -> bool:
    """Whether one instruction turns e4m3fn into float16."""
    return arch.startswith("sm") and int(arch[2:]) >= 89


def overlaps_launches(arch: str) -> bool:
    return arch.startswith("sm") and int(arch[2:]) >= 90


def padded(size: int) -> int:
    """The length of a block axis that holds `size` elements."""
    return max(1 << (size - 1).bit_length(), _MIN_DOT) if size else 0


def band_of(keys: Keys) -> int:
    return math.gcd(padded(keys.d_v), _BAND, keys.seam)


def parked_channels(tiles: Tiles, keys: Keys) -> int:
    """The width of the scratch through which widened queries reach shared memory."""
    if not keys.coded or tiles.rows < 64:
        return 0
    return padded(keys.d_v) + padded(keys.d - keys.d_v)


def _shared_bytes(tiles: Tiles, keys: Keys, queries_in_registers: bool) -> int:
    """A bound on what Triton allocates: queries, keys in flight, weights, and some to reduce in."""
    # From 64 rows on the products read shared memory themselves, which holds one more buffer.
    key_buffers = tiles.stages if tiles.rows >= 64 else max(tiles.stages - 1, 1)
    if keys.coded:  # as stored, and then widened
        key_buffers = tiles.stages
    vectors = key_buffers * tiles.tokens + (0 if queries_in_registers else tiles.rows)
    operands = vectors * (padded(keys.d_v) + padded(keys.d - keys.d_v)) + tiles.rows * tiles.tokens
    reordered = tiles.tokens * keys.d if tiles.fenced else 0  # codes, on their way to be widened
    return 2 * operands + reordered + 2 * _KIB


@lru_cache(maxsize=256)
def _fitting(keys: Keys, arch: str) -> tuple[Tiles, ...]:
    limit, plain, coded, in_registers = _target(arch)
    choices = coded if keys.coded else plain
    return tuple(tiles for tiles in choices if _shared_bytes(tiles, keys, in_registers) <= limit)


def why_no_tiles(keys: Keys, arch: str) -> str | None:
    if _fitting(keys, arch):
        return None
    d, d_v = keys.d, keys.d_v
    return f"keys of {d} channels with values of {d_v} do not fit the shared memory of {arch}"


def _ids_of(tiles: Tiles, keys: Keys) -> str:
    """How many of a step's tokens have a page id or a slot of their own."""
    if keys.page_size % tiles.tokens == 0:
        return "one"
    return "all" if keys.page_size == 1 else "several"


def decode_tiles(rows: int, keys: Keys, arch: str) -> Tiles:
    """The best tiles that fit, for `rows` query rows per cache head."""
    tiles = next(tiles for tiles in _fitting(keys, arch) if tiles.rows <= padded(rows))
    if arch == "sm90" and padded(keys.d_v) + padded(keys.d - keys.d_v) <= _USUAL_WIDTH:
        kind = "packed" if keys.seam else "8-bit" if keys.coded else "plain"
        tuned = _HOPPER_TUNED.get((tiles.rows, kind, _ids_of(tiles, keys)))
        if tuned and _ids_of(tuned, keys) == _ids_of(tiles, keys):
            return tuned
    if _ids_of(tiles, keys) == "one":
        return tiles
    # Each token has its own id, and Triton gives half of the stages to loading those.
    return tiles._replace(stages=2 * tiles.stages - 1)


def front_channels(d: int) -> int:
    """How many of a key's channels the first product takes: 192 are 128 and 64, not 256."""
    half = padded(d) // 2
    return half if 0 < d - half and padded(d - half) < half else d


def paged_tiles(rows: int | None, keys: Keys, listed: bool, arch: str) -> Tiles:
    """For requests of up to `rows` query rows per cache head, or None to suit any batch.

    There are three heights only, so that a change in the longest prefill compiles nothing.
    """
    height = min(padded(max(rows, 1)), 64) if rows is not None else 64
    if arch == "cpu":
        return _INTERPRETED[0]._replace(rows=height)
    tiles = _paged_tiles(height, keys, arch)
    # Where pages are `listed`, Triton gives half of the stages to loading their ids.
    return tiles._replace(stages=2 * tiles.stages - 1) if listed else tiles


def _paged_tiles(height: int, keys: Keys, arch: str) -> Tiles:
    d, d_v, front = keys.d, keys.d_v, front_channels(keys.d)
    token_bytes = 2 * (padded(front) + padded(d - front) + padded(d_v))
    if arch == "sm90" and height == _MIN_DOT and token_bytes <= 512:
        # Warps must meet for every softmax, so a program has as few as can hold a step.
        if keys.coded:
            return Tiles(16, 64, 2, 3, 4)
        return Tiles(16, 32, 1, 3, 6) if token_bytes <= 256 else Tiles(16, 32, 2, 3, 4)
    target = _target(arch)
    pipelined, tall = target.tiles[0].stages > 1, height == 64
    # Sums of 64 rows by 256 channels take the registers of two programs.
    programs = 1 if pipelined and tall and d_v > 128 else 2
    # Only Hopper has both the registers and the shared memory for long steps beside many rows.
    roomy = arch == "sm90" if tall else pipelined and target.shared_bytes > 128 * _KIB
    step_bytes = 64 * _KIB // programs if roomy else 16 * _KIB
    tokens = next(tokens for tokens in (64, 32, 16) if tokens * token_bytes <= step_bytes)
    if tall and token_bytes == 512 and arch in ("sm80", "sm90"):
        tokens //= 2  # or registers spill
    # Two steps are in flight. A lone program's are so long that there is room for only one.
    stages = 1 if not pipelined else 2 if programs == 1 and roomy else 3
    return Tiles(height, tokens, 8 // programs, stages, programs)


def copied_tokens(channels: int, arch: str) -> int:
    """The tokens that one program writes to a cache, or dequantises."""
    return max((65536 if arch == "cpu" else 1024) // padded(channels), 1)


class Grid(NamedTuple):
    """One program for each block of rows, in each slice of each part."""

    blocks: int  # over all cache heads
    parts: int
    slices: int
    split: bool

    @property
    def programs(self) -> int:
        return self.blocks * self.parts * self.slices


def chunks(d_v: int) -> int:
    return -(-d_v // CHUNK)


def piece_words(tiles: Tiles, d_v: int) -> int:
    """The four-byte words of one partial result: outputs, maxima, sums and its record."""
    return tiles.rows * (chunks(d_v) * CHUNK + 2) + RECORD_FIELDS


def decode_grid(
    tiles: Tiles, rows: int, cache_heads: int, d_v: int, parts: int, split: bool, processors: int
) -> Grid:
    """Slices the plan's parts until the GPU is full, as far as the bound on scratch allows."""
    blocks = cache_heads * -(-rows // tiles.rows)
    slices = max(tiles.programs * processors // (blocks * parts), 1)
    if split:
        # Only a program's first and last requests can be shared with another.
        program_bytes = 2 * 4 * piece_words(tiles, d_v)
        affordable = SCRATCH_BYTES_PER_PROCESSOR * processors // (blocks * program_bytes)
        parts = max(min(parts, affordable), 1)
        slices = max(min(slices, affordable // parts), 1)
    return Grid(blocks, parts, slices, split and parts * slices > 1)

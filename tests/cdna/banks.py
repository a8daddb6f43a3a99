"""LDS bank conflicts.

LDS serves an instruction in phases, each for a fixed set of lanes. Within a phase, a bank gives one
word a cycle, to any number of lanes. The phases are those that AMD documents for MI300 and that
have been measured on MI350; gfx90a is taken to be like gfx942.
"""

from functools import cache, lru_cache

import numpy as np

from .wave import LANES

# The phase of each four lanes of a half wave, in a read of 16 bytes a lane.
_QUADS_OF_32_BANKS = (0, 1, 2, 3, 1, 0, 3, 2)
_QUADS_OF_64_BANKS = (0, 1, 1, 0, 1, 0, 0, 1)


@cache
def phases(arch, size, reading):
    """The number of banks, and the phase of each lane, for an access of `size` bytes a lane."""
    banks = 64 if arch == "gfx950" and reading and size != 12 else 32
    if reading and size > 8:
        quads = _QUADS_OF_64_BANKS if banks == 64 else _QUADS_OF_32_BANKS
        return banks, np.tile(np.repeat(quads, 4), 2) + LANES // 32 * (max(quads) + 1)
    words = 4 if size > 8 else -(-size // 4)
    return banks, LANES // (banks // words)


@lru_cache(maxsize=2**14)
def _extra_cycles(arch, size, reading, addresses, active):
    banks, phase = phases(arch, size, reading)
    words = np.frombuffer(addresses, np.uint32)[:, None] // 4 + np.arange(-(-size // 4))
    asked = np.unique(phase[np.frombuffer(active, bool), None] << 32 | words)
    queues = np.bincount((asked >> 32) * banks + asked % banks, minlength=8 * banks)
    return int(np.maximum(queues.reshape(8, banks).max(1) - 1, 0).sum())


def extra_cycles(arch, size, reading, addresses, active):
    """What conflicts add to one instruction. `addresses` are those of the `active` lanes."""
    return _extra_cycles(arch, size, reading, addresses.tobytes(), active.tobytes())

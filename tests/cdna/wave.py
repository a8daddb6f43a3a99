"""The state of 64 lanes that execute together."""

from functools import lru_cache

import numpy as np

from .assembly import EXEC, Operand

LANES = np.arange(64)
WORD = 2**32 - 1
POISON = 0x7FC07FC0  # NaN as float32, and twice as bfloat16 or float16
_WORDS = np.dtype(np.uint32)
EXEC_MASK = Operand("s", EXEC, 2)


@lru_cache(maxsize=4096)
def _in_every_lane(word):
    return np.frombuffer(word.to_bytes(4, "little") * 64, np.uint32)


@lru_cache(maxsize=4096)
def _flags(bits):
    octets = np.frombuffer(bits.to_bytes(8, "little"), np.uint8)
    return np.frombuffer(np.unpackbits(octets, bitorder="little").tobytes(), bool)


class Wave:
    def __init__(self, number, program, memory, lds, counts):
        self.number, self.arch, self.labels = number, program.arch, program.labels
        self.memory, self.lds, self.counts = memory, lds, counts
        self.vectors = np.full((512, 64), POISON, np.uint32)
        self.rows = list(self.vectors)  # the same registers, and quicker to index
        self.scalars = [POISON] * 128
        self.spilled = {}  # a register's worth for each offset in scratch
        self.pc, self.scc = 0, False
        self.waiting = self.ended = False
        self.set_scalar(EXEC_MASK, -1)

    def scalar(self, operand):
        if operand.kind == "number":
            return operand.bits()
        if operand.count == 1:
            return self.scalars[operand.value]
        words = self.scalars[operand.value : operand.value + operand.count]
        return sum(word << 32 * index for index, word in enumerate(words))

    def set_scalar(self, operand, value):
        for index in range(operand.count):
            self.scalars[operand.value + index] = value >> 32 * index & WORD
        if operand.value >= EXEC:
            self.active = self.mask(EXEC_MASK)
            self.all_active = self.scalar(EXEC_MASK) == 2**64 - 1

    def mask(self, operand):
        """A pair of scalar registers as a flag for each lane."""
        return _flags(self.scalar(operand) % 2**64)

    def set_mask(self, operand, flags):
        octets = np.packbits(flags & self.active, bitorder="little")
        self.set_scalar(operand, int.from_bytes(octets.tobytes(), "little"))

    def word(self, operand, index=0, half=False):
        """One register's worth of any source, as uint32 `[64]`."""
        if operand.kind == "v":
            return self.rows[operand.value + index]
        if operand.kind == "s":
            return _in_every_lane(self.scalars[operand.value + index])
        return _in_every_lane(operand.bits(half) >> 32 * index & WORD)

    def long(self, operand):
        return self.word(operand, 1).astype(np.uint64) << 32 | self.word(operand)

    def registers(self, operand):
        return self.vectors[operand.value : operand.value + operand.count]

    def set_words(self, operand, words, lanes=None):
        target = self.rows[operand.value] if operand.count == 1 else self.registers(operand)
        if lanes is None and self.all_active:
            target[...] = words.view(_WORDS)
        else:
            np.copyto(target, words.view(_WORDS), where=self.active if lanes is None else lanes)

    def set_long(self, operand, values):
        self.set_words(operand, values.view(np.uint32).reshape(64, 2).T)

    def lane_bytes(self, operand):
        """What each lane holds in the registers: uint8 `[64, 4 * count]`."""
        return self.registers(operand).T.copy().view(np.uint8)

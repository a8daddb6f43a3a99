"""The state of 64 lanes that execute together."""

import numpy as np

from .assembly import EXEC, Operand

LANES = np.arange(64)
WORD = 2**32 - 1
POISON = 0x7FC07FC0  # NaN as float32, and twice as bfloat16 or float16
EXEC_MASK = Operand("s", EXEC, 2)


class Wave:
    def __init__(self, number, program, memory, lds, counts):
        self.number, self.arch, self.labels = number, program.arch, program.labels
        self.memory, self.lds, self.counts = memory, lds, counts
        self.vectors = np.full((512, 64), POISON, np.uint32)
        self.scalars = [POISON] * 128
        self.spilled = {}  # a register's worth for each offset in scratch
        self.pc, self.scc = 0, False
        self.waiting = self.ended = False
        self.set_scalar(EXEC_MASK, -1)

    def scalar(self, operand):
        if operand.kind == "number":
            return operand.bits()
        words = self.scalars[operand.value : operand.value + operand.count]
        return sum(word << 32 * index for index, word in enumerate(words))

    def set_scalar(self, operand, value):
        for index in range(operand.count):
            self.scalars[operand.value + index] = value >> 32 * index & WORD
        if operand.value >= EXEC:
            self.active = self.mask(EXEC_MASK)

    def mask(self, operand):
        """A pair of scalar registers as a flag for each lane."""
        octets = (self.scalar(operand) % 2**64).to_bytes(8, "little")
        return np.unpackbits(np.frombuffer(octets, np.uint8), bitorder="little").view(bool)

    def set_mask(self, operand, flags):
        octets = np.packbits(flags & self.active, bitorder="little")
        self.set_scalar(operand, int.from_bytes(octets.tobytes(), "little"))

    def word(self, operand, index=0, half=False):
        """One register's worth of any source, as uint32 `[64]`."""
        if operand.kind == "v":
            return self.vectors[operand.value + index]
        if operand.kind == "s":
            return np.full(64, self.scalars[operand.value + index], np.uint32)
        return np.full(64, operand.bits(half) >> 32 * index & WORD, np.uint32)

    def long(self, operand):
        return self.word(operand, 1).astype(np.uint64) << 32 | self.word(operand)

    def registers(self, operand):
        return self.vectors[operand.value : operand.value + operand.count]

    def set_words(self, operand, words, lanes=None):
        where = self.active if lanes is None else lanes
        np.copyto(self.registers(operand), words.view(np.uint32), where=where)

    def set_long(self, operand, values):
        self.set_words(operand, values.view(np.uint32).reshape(64, 2).T)

    def lane_bytes(self, operand):
        """What each lane holds in the registers: uint8 `[64, 4 * count]`."""
        return self.registers(operand).T.copy().view(np.uint8)

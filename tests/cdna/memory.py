"""Global memory and LDS, which raise on the accesses that hardware would let pass."""

from functools import lru_cache

import numpy as np


class Fault(Exception):
    """The kernel did what a correct one does not."""


class GlobalMemory:
    """Byte arrays at their addresses in this process. Nothing else may be touched."""

    def __init__(self, arrays):
        self.regions = [(array.ctypes.data, array) for array in arrays]

    def _places(self, addresses, size):
        """Yields an array, which of the addresses lie in it, and the indices of their bytes."""
        left = np.ones(len(addresses), bool)
        for start, array in self.regions:
            inside = (addresses >= start) & (addresses <= start + len(array) - size)
            if inside.any():
                yield array, inside, addresses[inside, None] - start + np.arange(size)
                left &= ~inside
                if not left.any():
                    return
        if left.any():
            raise Fault(f"global access out of bounds: {size} bytes at {addresses[left][0]:#x}")

    def read(self, addresses, size):
        data = np.empty((len(addresses), size), np.uint8)
        for array, inside, indices in self._places(addresses, size):
            data[inside] = array[indices]
        return data

    def write(self, addresses, data):
        for array, inside, indices in self._places(addresses, data.shape[1]):
            array[indices] = data[inside]


@lru_cache(maxsize=4096)
def _byte_indices(addresses, size):
    indices = np.frombuffer(addresses, np.uint32)[:, None] + np.arange(size)
    return indices, indices.max(initial=-1) + 1


class Lds:
    """A workgroup's shared memory. Each byte knows the waves that used it since the barrier.

    Triton has several waves store the same value in one place, so that is not a race.
    """

    def __init__(self, size):
        self.bytes = np.full(size, 0xFF, np.uint8)  # NaN in every float type
        self.readers, self.writers = np.zeros((2, size), np.uint16)  # a bit for each wave

    def barrier(self):
        self.readers[:] = self.writers[:] = 0

    def _indices(self, addresses, size):
        indices, end = _byte_indices(addresses.tobytes(), size)
        if end > len(self.bytes):
            raise Fault(f"LDS access out of bounds: {size} bytes at {addresses.max()}")
        return indices

    def read(self, wave, addresses, size):
        indices = self._indices(addresses, size)
        writers = self.writers[indices]
        if np.count_nonzero(writers) > np.count_nonzero(writers & 1 << wave):
            raise Fault("LDS race: no barrier between another wave's write and this read")
        self.readers[indices] |= 1 << wave
        return self.bytes[indices]

    def write(self, wave, addresses, data):
        indices = self._indices(addresses, data.shape[1])
        others = (self.readers[indices] | self.writers[indices]) & ~np.uint16(1 << wave)
        if ((others != 0) & (self.bytes[indices] != data)).any():
            raise Fault("LDS race: no barrier between another wave's access and this write")
        self.writers[indices] |= 1 << wave
        self.bytes[indices] = data

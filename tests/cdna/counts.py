"""What the emulator counts in a launch, for want of a clock."""

from collections import Counter
from dataclasses import dataclass, field

WIDE = 16  # bytes a lane


@dataclass
class Counts:
    kernel: str
    scratch_bytes: int = 0  # of a lane, for spills and its stack
    products: int = 0  # matrix instructions, of which one with a 32 x 32 result counts twice
    conflicts: Counter = field(default_factory=Counter)  # cycles lost to LDS banks, by instruction
    narrow_loads: list = field(default_factory=list)  # (addresses, bytes) of those under WIDE

    def loaded(self, addresses, size):
        if size < WIDE:
            self.narrow_loads.append((addresses, size))

    def narrow_bytes(self, tensor):
        """How many different bytes of a tensor's storage the narrow loads took."""
        storage = tensor.untyped_storage()
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        return len(
            {
                address + byte
                for addresses, size in self.narrow_loads
                for address in addresses[(start <= addresses) & (addresses < end)].tolist()
                for byte in range(size)
            }
        )


launches = []  # the Counts of each, until someone clears it

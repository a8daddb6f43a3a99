"""Launches a kernel: workgroups one after another, and their waves in turn between barriers."""

import numpy as np

from . import access, fp8, scalar, vector  # noqa: F401 (they register the instructions)
from .assembly import Operand, parse
from .counts import Counts, launches
from .memory import Fault, GlobalMemory, Lds
from .opcodes import decode
from .wave import LANES, Wave

LDS_BYTES = {"gfx90a": 64 * 1024, "gfx942": 64 * 1024, "gfx950": 160 * 1024}
# The registers that a wave may ask to start with, in order, and how many each takes.
_USER_REGISTERS = {"private_segment_buffer": 4, "kernarg_segment_ptr": 2, "flat_scratch_init": 2}
_NOT_PROVIDED = ("user_sgpr_dispatch_ptr", "user_sgpr_queue_ptr", "user_sgpr_dispatch_id")


class Kernel:
    def __init__(self, assembly, name="kernel"):
        self.assembly, self.program, self.name = assembly, parse(assembly), name
        self.handlers = decode(self.program.instructions)
        if wanted := [name for name in _NOT_PROVIDED if self.program.settings.get(name)]:
            raise NotImplementedError(f"the emulator lacks: {wanted}")
        self.explicit = [each for each in self.program.arguments if "hidden" not in each[2]]
        self.argument_sizes = [size for _, size, _ in self.explicit]

    def launch(self, grid, waves, lds_bytes, arguments, arrays):
        """`arguments` are the bytes of each; `arrays` are all the memory that it may touch."""
        arch, settings = self.program.arch, self.program.settings
        lds_bytes += settings.get("group_segment_fixed_size", 0)
        if lds_bytes > LDS_BYTES[arch]:
            raise Fault(f"{lds_bytes} bytes of LDS do not fit {arch}")
        segment = self._argument_segment(arguments, grid, waves)
        memory = GlobalMemory([*arrays, segment])
        counts = Counts(self.name, settings.get("private_segment_fixed_size", 0))
        launches.append(counts)
        with np.errstate(all="ignore"):
            for reversed_group in np.ndindex(grid[::-1]):
                group, lds = reversed_group[::-1], Lds(lds_bytes)
                running = [Wave(n, self.program, memory, lds, counts) for n in range(waves)]
                for wave in running:
                    self._start(wave, group, segment)
                while running:
                    for wave in running:
                        self._advance(wave, group)
                    lds.barrier()
                    running = [wave for wave in running if not wave.ended]

    def _argument_segment(self, arguments, grid, waves):
        places = self.program.arguments
        if self.argument_sizes != [len(argument) for argument in arguments]:
            raise Fault("the arguments are not those that the kernel declares")
        # Wide scalar loads may reach past the last argument.
        end = max((offset + size for offset, size, _ in places), default=0)
        segment = bytearray(b"\xff" * (end + 64))
        for (offset, size, _), argument in zip(self.explicit, arguments, strict=True):
            segment[offset : offset + size] = argument
        shape = {"block_count": grid, "group_size": (64 * waves, 1, 1), "remainder": (0, 0, 0)}
        hidden = {
            f"hidden_{name}_{axis}": value
            for name, values in shape.items()
            for axis, value in zip("xyz", values, strict=True)
        }
        for offset, size, kind in places:
            if kind in hidden:
                segment[offset : offset + size] = hidden[kind].to_bytes(size, "little")
        return np.frombuffer(segment, np.uint8)

    def _start(self, wave, group, segment):
        """Arguments are not preloaded: such kernels begin with code that loads them instead."""
        settings = self.program.settings
        wave.vectors[0] = 64 * wave.number + LANES
        first = 4 * settings.get("user_sgpr_private_segment_buffer", 0)
        wave.set_scalar(Operand("s", 0, first), access.SCRATCH_DESCRIPTOR)
        wave.set_scalar(Operand("s", first, 2), segment.ctypes.data)
        used = sum(n * settings.get(f"user_sgpr_{name}", 0) for name, n in _USER_REGISTERS.items())
        first = settings.get("user_sgpr_count", used)
        for axis, number in zip("xyz", group, strict=True):
            if settings.get(f"system_sgpr_workgroup_id_{axis}", axis == "x"):
                wave.scalars[first] = number
                first += 1

    def _advance(self, wave, group):
        """To the next barrier, or the end."""
        wave.waiting = False
        instructions, handlers = self.program.instructions, self.handlers
        while not wave.waiting:
            instruction = instructions[wave.pc]
            function, groups = handlers[wave.pc]
            wave.pc += 1
            try:
                function(wave, instruction, *groups)
            except Fault as fault:
                where = f"`{instruction.text}` in wave {wave.number} of workgroup {group}"
                raise Fault(f"{fault}, at {where}") from None

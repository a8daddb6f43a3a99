"""Overrides Hopper's choice of a loop for sparse decode over packed caches."""

from unittest import mock

from flash_mla_rocm.backends.native import loops

LOOPS = {f"{'lockstep' if loop.lockstep else 'main'}-{loop.rows}": loop for loop in loops.LOOPS}
WHOLE, EVEN, LINE = 0, 1, -1  # among a loop's choices; EVEN is LINE for too many queries


def forced(name, cut):
    def choose(shape, *_):
        return [choice for choice in loops.choices(shape) if choice.loop is LOOPS[name]][cut]

    return mock.patch.multiple(loops, quickest=choose, surely_quicker=choose)

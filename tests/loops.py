"""Overrides Hopper's choice of a loop, which for the small calls of tests is mostly the same."""

from unittest import mock

from flash_mla_rocm.backends.native import loops, ways

LOOPS = {f"{'lockstep' if loop.lockstep else 'main'}-{loop.rows}": loop for loop in loops.LOOPS}
WHOLE, EVEN, LINE = 0, 1, -1  # among a loop's choices; EVEN is LINE for too many queries


def usual_blocks():
    """Dense calls get the loop that suits their rows, however short they are."""
    return mock.patch.object(ways, "_UNPLANNED", 0)


def forced(name, cut):
    """For sparse decode over packed caches."""

    def choose(shape, *_):
        return [choice for choice in loops.choices(shape) if choice.loop is LOOPS[name]][cut]

    return mock.patch.multiple(loops, quickest=choose, surely_quicker=choose)

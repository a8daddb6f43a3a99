"""FlashMLA's submodule of this name, for code that imports from it."""

from . import *  # noqa: F403

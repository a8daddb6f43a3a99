"""Builds the native extension and sets up a checkout. It runs before torch is installed."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """A failure whose message tells the user what went wrong."""

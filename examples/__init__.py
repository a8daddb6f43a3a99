"""Programs that use the library. Run one with `python -m examples.<name>`."""

"""The commands of `python -m flash_mla_rocm`."""

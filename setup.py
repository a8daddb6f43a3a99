"""Adds the native extension, where this machine calls for one, to what pyproject.toml declares."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip leaves the project off the path

from build_support import BuildError, native

try:
    TARGETS = native.wanted()
except BuildError as error:
    sys.exit(f"error: {error}")


class BuildNative(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            native.build(TARGETS, Path(self.get_ext_fullpath(extension.name)).resolve())
        except BuildError as error:
            sys.exit(f"error: {error}")


NATIVE = Extension("flash_mla_rocm._native", sources=[], optional=not TARGETS.named)
setup(ext_modules=[NATIVE] if TARGETS.archs else [], cmdclass={"build_ext": BuildNative})

"""Hands the extension to tools/build.py. Everything else is in pyproject.toml."""

import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from tools.build import MODULE, build
from tools.toolchain import default_target


class _BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build(default_target()), target)


setup(ext_modules=[Extension(f"hipgrad.{MODULE}", [])], cmdclass={"build_ext": _BuildWithNinja})

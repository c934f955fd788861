"""Hands the extension to tools/build.py. Everything else is in pyproject.toml.

The library loads only under the PyTorch release that it was built for. pip builds in an isolated
environment, so this looks past that for the user's own PyTorch, and asks pip for one only if there
is none.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

_PROBE = """
import importlib.util, json, sys
print(json.dumps(sys.path[1:] if importlib.util.find_spec("torch") else []))
"""
# pip isolates a build through environment variables, which -E ignores.
_PATH_TO_USERS_TORCH = json.loads(subprocess.check_output([sys.executable, "-E", "-c", _PROBE]))
sys.path += _PATH_TO_USERS_TORCH


class _BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import torch

        from tools.build import LIBRARY, build
        from tools.toolchain import default_target

        # The PyTorch that pip picks by itself is a GPU build, also where there is no GPU.
        cpu_will_do = not _PATH_TO_USERS_TORCH and not torch.cuda.is_available()
        package = Path(self.get_ext_fullpath(ext.name)).parent
        package.mkdir(parents=True, exist_ok=True)
        shutil.copy(build(default_target(cpu_will_do=cpu_will_do)), package / LIBRARY)

    def get_ext_filename(self, fullname: str) -> str:
        from tools.build import LIBRARY

        return str(Path(super().get_ext_filename(fullname)).with_name(LIBRARY))


setup(
    ext_modules=[Extension("hipgrad._C", [])],
    cmdclass={"build_ext": _BuildWithNinja},
    setup_requires=[] if _PATH_TO_USERS_TORCH else ["torch>=2.10"],
)

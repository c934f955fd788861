"""pip and uv, as users run them: in a new environment that has only PyTorch, outside the checkout.

The compilers are mocks, whose linker copies the library under test. So each build takes seconds.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

import hipgrad

pytestmark = [pytest.mark.installs, pytest.mark.no_build]

ROOT = Path(__file__).parent.parent
TORCH = Path(torch.__file__).parent
NOT_BESIDE_TORCH = re.compile(
    r"pip\b|ninja|setuptools|wheel|pkg_resources|_?distutils|hipgrad|.*pth$"
)
# The README's commands.
INSTALL = {
    "pip": ["pip", "install"],
    "uv": ["uv", "pip", "install", "--no-build-isolation-package", "hipgrad"],
}
MOCK_COMPILER = """#!/bin/sh
echo "$0 $*" >>{log}
source=/dev/null
[ "$1" = -shared ] && source={library}
while [ "$1" != -o ]; do shift; done
cp "$source" "$2"
"""


class User:
    """An environment, and a folder to run commands in."""

    def __init__(self, home):
        self.home, self.log = home, home / "commands"
        venv.create(home / "env", with_pip=True)
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": home / "env"}))
        self.run("pip", "uninstall", "--yes", "setuptools")
        for entry in TORCH.parent.iterdir():
            if entry.suffix == ".dist-info" and not NOT_BESIDE_TORCH.match(entry.name):
                shutil.copytree(entry, self.packages / entry.name)
            elif entry != TORCH and not NOT_BESIDE_TORCH.match(entry.name):
                (self.packages / entry.name).symlink_to(entry)
        shutil.copytree(TORCH, self.packages / "torch", copy_function=os.symlink)
        self.add_compiler(home / "c++")

    def add_compiler(self, path):
        library = hipgrad._extension.library.__file__
        add_program(path, MOCK_COMPILER.format(log=self.log, library=library))

    def make_torch_a_rocm_build(self, release, runtime):
        runtime.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", runtime], check=True)
        version = self.packages / "torch/version.py"
        text = version.read_text()
        version.unlink()
        loading = f"import ctypes\nctypes.CDLL('{runtime}')"
        version.write_text(f"{text}\ncuda, hip = None, '{release}'\n{loading}\n")

    def run(self, *command, cwd=None, fails=False, **variables):
        programs = [self.home / "env/bin", sysconfig.get_path("scripts"), os.environ["PATH"]]
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {
            "PATH": os.pathsep.join(map(str, programs)),
            "VIRTUAL_ENV": str(self.home / "env"),
            "CXX": str(self.home / "c++"),
            "UV_CACHE_DIR": str(self.home / "cache"),
            "CCACHE_DISABLE": "1",
        }
        finished = subprocess.run(
            command,
            cwd=cwd or self.home,
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        assert (finished.returncode != 0) == fails, finished.stdout + finished.stderr
        return finished.stderr if fails else finished.stdout

    def assert_hipgrad_runs(self):
        code = (
            "import torch, hipgrad; x = torch.tensor([[0.0, 0], [3, 4]], requires_grad=True);"
            "hipgrad.pdist(x).backward(); print(*(5 * x.grad[1]).round().tolist())"
        )
        assert self.run("python", "-c", code) == "3.0 4.0\n"


def add_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


@pytest.fixture
def source(tmp_path):
    """A git repository with the working tree's files."""
    folder = tmp_path / "source"
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--message=All files"]):
        subprocess.run([*git, *step], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("installer", INSTALL)
def test_from_a_git_url_and_then_the_repair_command(installer, user, source):
    user.run(*INSTALL[installer], f"git+{source.as_uri()}", HIPGRAD_TARGET="cpu")
    (library,) = user.packages.glob("hipgrad/*.so")
    assert library.stat().st_size > 0
    library.rename(library.with_name("_C_torch2_0.so"))
    repair = re.search("pip install .*", user.run("python", "-c", "import hipgrad", fails=True))
    command = ["uv"] * (installer == "uv") + shlex.split(repair[0])
    user.run(*command, cwd=source, HIPGRAD_TARGET="cpu")
    user.assert_hipgrad_runs()


@pytest.mark.parametrize("installer", INSTALL)
def test_from_a_wheel(installer, user, source):
    user.run("pip", "wheel", "--no-deps", source, HIPGRAD_TARGET="cpu")
    shutil.rmtree(source)
    user.run(*INSTALL[installer], *user.home.glob("hipgrad-*.whl"))
    user.assert_hipgrad_runs()


def test_uv_needs_no_option_in_the_source_folder(user, source):
    user.run("uv", "pip", "install", ".", cwd=source, HIPGRAD_TARGET="cpu")
    assert str(user.packages / "torch/include") in user.log.read_text()


def test_an_isolated_build_with_uv_stops_and_gives_the_command(user, source):
    message = user.run("uv", "pip", "install", source, fails=True)
    assert shlex.join(INSTALL["uv"]) in message
    assert not user.log.exists()


def rocm_7_2(user):
    """PyTorch's wheel has the runtime, and the compiler is in an installation of its own."""
    home = user.home / "rocm"
    return home, user.packages / "torch/lib/libamdhip64.so", {"ROCM_HOME": str(home)}


def rocm_7_14(user):
    """Both are in a wheel, whose scripts on PATH import a package that pip's isolation hides."""
    home = user.packages / "_rocm_sdk_core"
    for package in (home, user.packages / "rocm_sdk_core"):
        add_program(package / "__init__.py", "")
    for name in ("hipcc", "amdclang++"):
        script = f"#!{user.home / 'env/bin/python'}\nimport rocm_sdk_core\n"
        add_program(user.home / "env/bin" / name, script)
    return home, home / "lib/libamdhip64.so.7", {}


@pytest.mark.parametrize("installer", INSTALL)
@pytest.mark.parametrize(("release", "layout"), [("7.2", rocm_7_2), ("7.14", rocm_7_14)])
def test_with_rocm(release, layout, installer, user, source):
    home, runtime, variables = layout(user)
    compiler = home / "lib/llvm/bin/amdclang++"
    (home / "include/hip").mkdir(parents=True)
    for path in (compiler, home / "bin/hipcc"):
        user.add_compiler(path)
    user.make_torch_a_rocm_build(release, runtime)
    user.run(*INSTALL[installer], source, PYTORCH_ROCM_ARCH="gfx1102", **variables)
    *commands, link = user.log.read_text().splitlines()
    kernels = [line for line in commands if "-x hip" in line]
    compiled = re.findall(r"csrc/hip/\w+/\w+\.hip(?= )", " ".join(kernels))
    assert sorted(source / name for name in compiled) == sorted(source.glob("csrc/hip/*/*.hip"))
    assert all(line.startswith(f"{compiler} --rocm-path={home} ") for line in kernels)
    assert all("--offload-arch=gfx1102" in line for line in kernels)
    assert str(runtime) in link.split()

"""The command line and the examples, as users run them."""

import json
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import hipgrad
from hipgrad import _demo
from support import DEVICE, EMULATED, ON_GPU, PACKAGE, TARGET, python

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.skipif(EMULATED, reason="its sizes are too large to emulate")
def test_demo():
    finished = python("-m", "hipgrad", "--json")
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    assert report["target"] == TARGET
    assert len(report["rows"]) > 10
    assert all(row["correct"] and row["mebibytes"] > 0 for row in report["rows"])


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    case = _demo._Case("wrong", lambda x: hipgrad.mul(x, 1.001), lambda x: x + 0, [(9,)])
    monkeypatch.setattr(_demo, "_cases", lambda size: [case])
    monkeypatch.setattr(sys, "argv", ["hipgrad"])
    with pytest.raises(SystemExit, match="1"):
        runpy.run_module("hipgrad", run_name="__main__")
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.no_build
def test_run_a_script(tmp_path):
    (tmp_path / "sibling.py").write_text("import hipgrad")
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, sibling\n"
        "print(__name__, sibling.hipgrad.is_enabled(), *sys.argv[1:])\nsys.exit(3)"
    )
    finished = python("-m", "hipgrad", "run", script, "--json", "--", "run")
    assert (finished.returncode, finished.stdout) == (3, "__main__ True --json -- run\n")
    assert "overrid" not in finished.stderr.lower()


LIKE_PYTHON = """
import atexit, os, pickle, subprocess, sys

class Checkpoint:
    pass

print(__file__, sys.argv, sys.path, sys.flags, "torch" in sys.modules, os.getenv("CUSTOMIZED"))
atexit.register(lambda: print(len(pickle.dumps(Checkpoint()))))
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], check=True)
import torch
assert ("hipgrad" in sys.modules and sys.modules["hipgrad"].is_enabled()) == {enabled}
"""


@pytest.mark.no_build
def test_run_is_python_with_routing_once_torch_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.environ['CUSTOMIZED'] = 'yes'")
    printed = []
    for run in ([], ["-m", "hipgrad", "run"]):
        (tmp_path / "train.py").write_text(LIKE_PYTHON.format(enabled=bool(run)))
        path = f"{PACKAGE.parent}{os.pathsep}{tmp_path}"
        finished = python("-Bu", *run, "train.py", path=path, cwd=tmp_path)
        assert finished.returncode == 0, finished.stderr
        printed.append(finished.stdout)
    assert printed[1] == printed[0]
    assert printed[0].count("False yes") == 2


SPAWNER = """
import torch, hipgrad

def work(rank):
    torch.ones(2, 3, device="{device}").softmax(1)
    print("child", hipgrad.is_enabled())

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=1)
"""


def test_run_a_module_whose_children_report(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNER.format(device=DEVICE))
    path = f"{PACKAGE.parent}{os.pathsep}{tmp_path}"
    finished = python("-m", "hipgrad", "run", "--report", "-m", "train", path=path)
    assert (finished.returncode, finished.stdout) == (0, "child True\n"), finished.stderr
    assert "hipgrad, in process" in finished.stderr
    assert ("aten::_softmax" in finished.stderr) == (EMULATED or ON_GPU)


@pytest.mark.no_build
def test_run_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import os, hipgrad\nprint(os.environ['WORLD_SIZE'], hipgrad.is_enabled())")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    finished = python(*torchrun, "-m", "hipgrad", "run", script)
    assert (finished.returncode, finished.stdout) == (0, "1 True\n"), finished.stderr


@pytest.mark.no_build
def test_import_under_another_pytorch_release(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "hipgrad", ignore=shutil.ignore_patterns("*.so"))
    (package / "_C_torch2_0.so").touch()
    message = python("-c", "import hipgrad", path=tmp_path).stderr
    assert "ImportError: hipgrad was not built for PyTorch" in message
    assert "pip install --no-build-isolation" in message


@pytest.mark.no_build
@pytest.mark.parametrize(
    ("library", "attribute", "expected"),
    [
        ("target = 'cuda'", "hip", "built for NVIDIA GPUs, but PyTorch .* is for AMD GPUs"),
        ("target = 'rocm'", "cuda", "built for AMD GPUs, but PyTorch .* is for NVIDIA GPUs"),
        ("raise ImportError('libamdhip64.so.7: cannot open')", "cuda", "built for AMD GPUs, but"),
    ],
)
def test_import_under_the_other_vendors_pytorch(library, attribute, expected, tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "hipgrad", ignore=shutil.ignore_patterns("*.so"))
    (package / f"{hipgrad._extension.library.__name__.split('.')[1]}.py").write_text(library)
    code = f"import torch.version as v; v.cuda = v.hip = None; v.{attribute} = '1'; import hipgrad"
    assert re.search(
        f"ImportError: hipgrad was {expected}", python("-c", code, path=tmp_path).stderr
    )


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    """Runs a small example in `tmp_path`, and gives the lines that it prints."""

    def run(name, *flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, "--small", "--device", DEVICE, *flags])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("name", ["embedding", "segmentation", "attention", "fine_tune"])
def test_example_tracks_plain_pytorch(name, example, tmp_path):
    for package in {"embedding": ["sklearn", "matplotlib"], "fine_tune": ["transformers"]}.get(
        name, []
    ):
        pytest.importorskip(package)
    lines = example(name, *["--random-weights"] * (name == "fine_tune"))[1:4]
    plain, *others = ([float(loss) for loss in line.split()[-4:-2]] for line in lines)
    assert plain[1] < plain[0]
    assert others == [pytest.approx(plain, abs=0.02)] * (len(lines) - 1)
    assert (tmp_path / "embedding.png").exists() == (name == "embedding")


def test_kmeans_example_agrees_with_plain_pytorch(example):
    plain, ours = (float(line.split()[-3]) for line in example("kmeans")[1:3])
    assert ours == pytest.approx(plain, rel=1e-3)


def test_sinkhorn_example_moves_one_cloud_to_the_other(example, tmp_path):
    pytest.importorskip("matplotlib")
    losses = [float(line.split()[3].rstrip(",")) for line in example("sinkhorn")[:-1]]
    assert abs(losses[-1]) < losses[0] / 10
    assert (tmp_path / "sinkhorn.png").exists()

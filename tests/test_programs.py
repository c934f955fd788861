"""The command line and the examples, as users run them."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hipgrad
from hipgrad import _demo
from support import DEVICE, EMULATED, TARGET

PACKAGE = Path(hipgrad.__file__).parent
EXAMPLES = Path(__file__).parent.parent / "examples"


def python(*arguments, path=PACKAGE.parent):
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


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


def test_import_under_another_pytorch_release(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "hipgrad", ignore=shutil.ignore_patterns("*.so"))
    (package / "_C_torch2_0.so").touch()
    message = python("-c", "import hipgrad", path=tmp_path).stderr
    assert "ImportError: hipgrad was not built for PyTorch" in message
    assert "pip install --no-build-isolation" in message


@pytest.mark.parametrize("name", ["embedding", "segmentation", "attention"])
def test_example_tracks_plain_pytorch(name, tmp_path, monkeypatch, capsys):
    if name == "embedding":
        pytest.importorskip("sklearn")
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--small", "--device", DEVICE])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()[1:4]
    plain, *others = ([float(loss) for loss in line.split()[-4:-2]] for line in lines)
    assert plain[1] < plain[0]
    assert others == [pytest.approx(plain, abs=0.02)] * 2
    assert (tmp_path / "embedding.png").exists() == (name == "embedding")

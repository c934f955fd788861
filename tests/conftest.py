"""Options, markers and fixtures. The suite tests whichever build of hipgrad it can import."""

import contextlib
import gc
import sys
import warnings
from pathlib import Path

import hypothesis
import pytest
import torch

sys.path.append(str(Path(__file__).parent.parent / "python"))  # a build in place

import hipgrad
import support
from cards import CARDS


def pytest_addoption(parser):
    parser.addoption("--dtype", help="only the cases of this dtype, such as bfloat16")
    parser.addoption("--long", action="store_true", help="also the long sweeps")
    parser.addoption("--once", action="store_true", help="repeat no step, for the sanitizers")
    parser.addoption("--installs", action="store_true", help="also run pip and uv, which download")
    parser.addoption("--card", choices=CARDS, help="plan within this smaller card's limits")


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "hipgrad",
        max_examples=1000 if config.getoption("--long") else 60,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("hipgrad")


def pytest_report_header():
    return f"hipgrad: {hipgrad.build_info()} on {support.DEVICE}"


def pytest_make_parametrize_id(val):
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    if isinstance(val, tuple) and all(isinstance(size, int) for size in val):
        return "x".join(map(str, val)) or "scalar"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("large"):  # one at a time, so that they fit the card
            item.add_marker(pytest.mark.xdist_group("large"))

    def applies(item):
        dtype = getattr(item, "callspec", None) and item.callspec.params.get("dtype")
        wanted = config.getoption("--dtype")
        needs = {marker.name for marker in item.iter_markers()}
        return not (
            (wanted and dtype and dtype != getattr(torch, wanted))
            or ("long" in needs and not config.getoption("--long"))
            or ("installs" in needs and not config.getoption("--installs"))
            or ("plans" in needs and support.TARGET == "cpu")
            or (needs & {"gpu", "large"} and not support.ON_GPU)
            or ("matrix_cores" in needs and not support.HAS_MATRIX_CORES)
            or ("no_build" in needs and support.EMULATED)
            or ("kernels" in needs and not (support.ON_GPU or support.EMULATED))
        )

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full garbage collection walks over PyTorch and all the tests.


@pytest.fixture(autouse=True, scope="session")
def _card(pytestconfig):
    name = pytestconfig.getoption("--card")
    with support.pretending(CARDS[name]) if name else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    """In deterministic mode `torch.empty` fills with NaN, so an unwritten element fails."""
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", ".*deterministic")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _large_memory(request):
    marker = request.node.get_closest_marker("large")
    if marker and torch.cuda.mem_get_info()[0] < marker.args[0] * 2**30:
        pytest.skip(f"needs {marker.args[0]} GiB of GPU memory")
    yield
    # Other workers may need the memory.
    if support.ON_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _emulated_device(request):
    """A test whose parameter `tiny` is set runs on the emulator's tiny device, in reverse order."""
    parameters = getattr(request.node, "callspec", None)
    with support.emulating(tiny=bool(parameters and parameters.params.get("tiny"))):
        yield

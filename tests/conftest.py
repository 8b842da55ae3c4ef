import gc
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from orbitquant.runtime.quantize.samples import BUDGETS, Budget
from tests.backends import NATIVE_BACKENDS, named_backend
from tests.mock_hub import MockHub

settings.register_profile(
    "seeded", max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
REAL_BUDGETS = dict(BUDGETS)
# Tiny models are quantized hundreds of times, and their narrow matrices need little text.
SHORT_BUDGETS = {"quick": Budget(4, 64), "full": Budget(8, 96)}


def pytest_configure():
    """Parallel workers share the cores out. Threads that spin while they wait for one would slow them all."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        own = cores[int(worker.removeprefix("gw")) % len(cores) :: workers]
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))
        torch.set_num_threads(len(own))


def pytest_collection_finish():
    _set_survivors_aside()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    yield
    if nextitem and nextitem.path != item.path:
        _set_survivors_aside()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings would report them as leaks.


def _set_survivors_aside():
    """Keeps later collections of garbage from walking through the libraries' million objects again and again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    BUDGETS.update(REAL_BUDGETS if item.get_closest_marker("hub") else SHORT_BUDGETS)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under CI a test that could read the reference data must run, since a skip would hide that it is broken."""
    report = yield
    must_run = os.environ.get("CI") and SHARED.is_dir() and "shared" in item.fixturenames
    if report.skipped and must_run and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"a golden test may not skip under CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", params=NATIVE_BACKENDS)
def backend(request):
    """Each native back end and instruction set in turn."""
    return named_backend(request.param)


@pytest.fixture(scope="session")
def shared():
    """Reference outputs and evaluation text, which lie beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ORBITQUANT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ORBITQUANT_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, empty_cache):
    """A mock in place of the hub. Its client keeps what it fetches in tmp_path / "downloads"."""
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        changed = dict(ENDPOINT=server.url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=tmp_path / "downloads")
        for name, value in changed.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", str(value))
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model: see tiny_models.build. It is built once, so edit only a copy."""
    from tests.tiny_models import build

    folders = {}

    def folder(family="llama", **changes):
        if (key := repr((family, changes))) not in folders:
            folders[key] = build(tmp_path_factory.mktemp(family.partition(",")[0]), family, **changes)
        return folders[key]

    return folder


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def float32_sdpa(monkeypatch):
    """Holds a GPU's kernels to the CPU's tolerance, which PyTorch's BF16 prompt attention alone would use up."""
    monkeypatch.setattr("orbitquant.kernels.sdpa.GPU_SDPA_DTYPE", torch.float32)


@pytest.fixture
def cli(capfd):
    """Runs the command in this process, and gives its exit status, standard output and standard error."""
    from orbitquant.runtime.cli.app import run

    def call(*arguments):
        capfd.readouterr()
        status = run(list(map(str, arguments)))
        return status, *capfd.readouterr()

    return call


@pytest.fixture
def refusal(cli):
    """Runs a command that must be refused, and gives the one line that says why."""

    def call(*arguments):
        status, out, err = cli(*arguments)
        assert (status, out) == (2, "") and err.startswith("error: ") and err.count("\n") == 1, (status, out, err)
        return err

    return call

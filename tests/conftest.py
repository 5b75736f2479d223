import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import qrotary_bench as qr

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--require-cuda", action="store_true", help="Fail, rather than skip, without a GPU."
    )
    parser.addoption("--toy", action="store_true", help="Run the GPU benchmark small, on a CPU.")
    parser.addoption("--require-vendor", help="Fail unless this backend's vendor engine works.")


def pytest_sessionstart(session):
    if session.config.getoption("--require-cuda") and not torch.cuda.is_available():
        pytest.exit(
            f"This needs an NVIDIA GPU, and torch {torch.__version__} sees none. Check the driver "
            "and that torch is a CUDA build. `tox -e bench` runs the same matrix on the CPU.",
            returncode=1,
        )
    if name := session.config.getoption("--require-vendor"):
        try:
            qr.get_backend(name, engine="vendor")
        except qr.UnavailableError as error:
            pytest.exit(str(error), returncode=1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _small_heap():
    """Freeze the heap as a worker does: runs collect garbage often, and a scan takes seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_optimizer_overrides():
    """Clear the 32-bit overrides that a Trainer leaves in bitsandbytes for later optimizers."""
    if optimizers := sys.modules.get("bitsandbytes.optim"):
        optimizers.GlobalOptimManager.get_instance().initialize()


@pytest.fixture(autouse=True)
def _known_runtime(monkeypatch):
    """Fix a worker's base memory, since measuring it starts another process. One test measures."""
    monkeypatch.setattr("qrotary_bench.planning.target._measure_runtime_bytes", lambda: 600 * 2**20)


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Return a function that builds a run of `tiny` on the CPU, in this process."""
    from runs import run_maker

    return run_maker(tmp_path_factory.mktemp("run"), "cpu")


@pytest.fixture
def small_tiles(monkeypatch):
    from long_row_support import shrink_tiles

    shrink_tiles(monkeypatch)


class Graphs:
    """Counts the graphs that are compiled, and the calls that run through them."""

    def __init__(self):
        self.compiled = self.calls = 0

    def __call__(self, graph, inputs):
        self.compiled += 1
        function = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def counted(*args):
            self.calls += 1
            return function(*args)

        return counted


@pytest.fixture
def graphs():
    torch.compiler.reset()
    counter = Graphs()
    with torch.compiler.set_stance(force_backend=counter):
        yield counter


@pytest.fixture
def forked_workers(monkeypatch, request):
    """Fork real workers, to save the ten seconds that each takes to import its libraries.

    A report's plots take seconds too, so they are drawn only for a test that is marked `plots`.
    """
    from forked import ForkedWorker

    from qrotary_bench.bench import launcher

    fresh = launcher.start_worker

    def start_worker(python, *rest):
        return fresh(python, *rest) if python else ForkedWorker(*rest)

    monkeypatch.setattr(launcher, "start_worker", start_worker)
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("qrotary_bench.reports.plots.make_plots", lambda rows: [])


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """Install the example plug-in and some faulty ones, for this process and its workers."""
    site, example = tmp_path / "site", Path(__file__).parents[1] / "backends" / "example-plugin"
    (site / "plugins-1.dist-info").mkdir(parents=True)
    shutil.copy(example / "qrotary_example.py", site)
    (site / "broken_plugin.py").write_text("raise RuntimeError('cannot find its kernels')")
    shutil.copy(Path(__file__).with_name("faulty_plugins.py"), site)
    points = ["example-int8 = qrotary_example:RowInt8", "broken = broken_plugin:Backend"]
    faulty = ("Killed", "Hangs", "Greedy", "Leaks", "Backwards")
    points += [f"{name.lower()} = faulty_plugins:{name}" for name in faulty]
    (site / "plugins-1.dist-info/METADATA").write_text("Name: plugins\nVersion: 1\n")
    (site / "plugins-1.dist-info/entry_points.txt").write_text(
        "\n".join(["[qrotary_bench.backends]", *points])
    )
    monkeypatch.syspath_prepend(site)
    for name in ("qrotary_example", "faulty_plugins"):  # Another test's copies.
        sys.modules.pop(name, None)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    return site


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the entry point in this process and an empty folder: (status, stdout, stderr)."""
    from qrotary_bench.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *args: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["qrotary-bench", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run

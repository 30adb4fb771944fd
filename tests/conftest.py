import atexit
import gc
import hashlib
import inspect
import os
import shutil
import signal
from functools import cache
from importlib.metadata import version

import checkpoints
import encoders
import pytest
import seeing
from filelock import FileLock
from hypothesis import HealthCheck, settings

from chairlift import LLM
from chairlift.checkpoint.folder import FolderSource

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith("CHAIRLIFT_")]:
    del os.environ[name]
os.environ["CHAIRLIFT_CACHE_DIR"] = "off"  # or one test's learned costs would steer the next

# Or the garbage collector would walk all of torch and transformers again and again.
gc.set_threshold(200_000)

# A shell starts background jobs deaf to Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keeps the imports out of explicit collections too, but for the last, which has to free them."""
    gc.freeze()
    atexit.register(gc.unfreeze)


@pytest.fixture(scope="session", autouse=True)
def one_thread(pytestconfig):
    """Two processes run the quick tests on two cores, where a second thread would mostly spin.

    A test of threads asks for them. Commands, servers and the slow tests keep the default.
    """
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.option.markexpr == "not slow":
            patch.setattr("chairlift.machine.usable_cores", lambda: 1)
        yield


@pytest.fixture(scope="session")
def variant(tmp_path_factory):
    """The folder and the transformers model of a tiny checkpoint, by name."""

    @cache
    def make(name):
        model = checkpoints.random_model(*checkpoints.VARIANTS[name])
        return checkpoints.save(model, tmp_path_factory.mktemp(name)), model

    return make


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder and the sentence-transformers model of a tiny embedder or reranker, by name."""

    @cache
    def make(name):
        return (folder := tmp_path_factory.mktemp(name)), encoders.make(name, folder)

    return make


@pytest.fixture(scope="session")
def stored(pytestconfig, tmp_path_factory):
    """The folder of a tiny checkpoint, embedder or reranker by name, without its oracle.

    pytest's cache keeps it between runs, so most tests never wait for transformers' import.
    """
    sources = [inspect.getsource(module) for module in (checkpoints, encoders, seeing)]
    versions = [version(name) for name in ("torch", "transformers", "sentence-transformers")]
    root = pytestconfig.cache.mkdir(hashlib.sha256(repr((sources, versions)).encode()).hexdigest())

    @cache
    def copy(name):
        folder = tmp_path_factory.mktemp(name)
        with FileLock(root / f"{name}.lock"):
            if (root / name).exists():
                return shutil.copytree(root / name, folder, dirs_exist_ok=True)
            if name in checkpoints.VARIANTS:
                checkpoints.save(checkpoints.random_model(*checkpoints.VARIANTS[name]), folder)
            elif name in seeing.SEEING:
                seeing.make(name, folder)
            else:
                encoders.make(name, folder)
            shutil.copytree(folder, root / "partial" / name, dirs_exist_ok=True).rename(root / name)
        return folder

    return copy


@pytest.fixture(scope="session")
def tiny(stored):
    return stored("llama3")


@pytest.fixture(scope="session")
def smol_folder():
    source = FolderSource(checkpoints.SMOL)
    source.fetch_rest()
    return source.folder


@pytest.fixture(scope="session")
def smol_cache(smol_folder, tmp_path_factory):
    """Makes a cache folder with SmolLM2's weights, which take a second to fit, and no costs."""
    fitted = tmp_path_factory.mktemp("fitted")
    for weights in ("auto", "int8"):
        LLM(smol_folder, weights=weights, threads=2, cache_dir=fitted).close()

    def make():
        folder = tmp_path_factory.mktemp("cache")
        for path in fitted.glob("*.chairlift-weights"):
            (folder / path.name).symlink_to(path)
        return folder

    return make


@pytest.fixture
def fitted_smol(smol_cache, monkeypatch):
    """The test's engines and commands find SmolLM2 fitted already."""
    monkeypatch.setenv("CHAIRLIFT_CACHE_DIR", str(smol_cache()))


@pytest.fixture(scope="session")
def smol(smol_cache):
    with LLM(checkpoints.SMOL, weights="int8", cache_dir=smol_cache()) as llm:
        yield llm


@pytest.fixture(scope="session")
def server(smol_cache):
    from servers import serving  # and with it OpenAI's client, which is slow to import

    with serving(checkpoints.SMOL, "--weights", "int8", "--cache-dir", smol_cache()) as server:
        yield server
        assert "Traceback" not in server.log

import os
import signal
from functools import cache

import checkpoints
import pytest
from hypothesis import HealthCheck, settings
from servers import serving

from chairlift import LLM
from chairlift.checkpoint.folder import Source

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith("CHAIRLIFT_")]:
    del os.environ[name]
os.environ["CHAIRLIFT_CACHE_DIR"] = "off"  # or one test's learned costs would steer the next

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
    import encoders

    @cache
    def make(name):
        return (folder := tmp_path_factory.mktemp(name)), encoders.make(name, folder)

    return make


@pytest.fixture(scope="session")
def tiny(variant):
    return variant("llama3")[0]


@pytest.fixture(scope="session")
def smol_folder():
    source = Source(checkpoints.SMOL)
    source.fetch_rest()
    return source.folder


@pytest.fixture(scope="session")
def smol():
    with LLM(checkpoints.SMOL, weights="int8") as llm:
        yield llm


@pytest.fixture(scope="session")
def server(smol_folder):
    with serving(checkpoints.SMOL, "--weights", "int8") as server:
        yield server
        assert "Traceback" not in server.log

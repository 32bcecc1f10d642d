"""Fixtures for every test. Imports stay light: the CUDA tests run with only NumPy, torch and pytest."""

import gc
import os
import uuid
from pathlib import Path

import pytest

from tests.support.servers import DaskCluster, S3Server, free_port, wait_for

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}",  # nothing listens: only the `s3` fixture has a store
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="made-up-secret-key",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)
os.environ.pop("PREFECT_API_URL", None)

try:
    from hypothesis import settings
except ImportError:
    pass
else:
    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that need a server or the corpus are slow. The longest start first, so that none is left to the end."""
    for item in items:
        if {"s3_server", "corpus"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.parent.name not in ("flows", "docs", "storage", "tuning"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch, Prefect and the tests


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would start with the files that have the most tests


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keep the tests away from the user's own cache and Prefect database."""
    os.environ["TOKENMILL_HOME"] = str(tmp_path_factory.mktemp("tokenmill-home"))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(scope="session")
def gpt2():
    """The path of GPT-2's tokenizer.json."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("openai-community/gpt2", "tokenizer.json")


@pytest.fixture(scope="session")
def corpus():
    """A folder of real text as Parquet files, when TOKENMILL_TEST_CORPUS names one."""
    if not os.environ.get("TOKENMILL_TEST_CORPUS"):
        pytest.skip("TOKENMILL_TEST_CORPUS is not set")
    return Path(os.environ["TOKENMILL_TEST_CORPUS"]).resolve()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    import s3fs

    server = S3Server(tmp_path_factory.mktemp("s3"))
    server.start()
    os.environ.update(server.environment)
    s3fs.S3FileSystem.clear_instance_cache()
    server.fs = s3fs.S3FileSystem(use_listings_cache=False)
    wait_for(lambda: server.fs.exists("tests") or server.fs.mkdir("tests"), "a bucket")
    wait_for(lambda: server.fs.pipe_file("tests/ready", b"1") or True, "a first write")
    yield server
    server.kill()


@pytest.fixture
def s3(s3_server):
    """The URL of an empty prefix on the S3 server. `s3_server.fs` is a client for it."""
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def cluster(tmp_path, s3_server):
    """Started after S3, so that workers have its credentials in their environment."""
    (tmp_path / "dask").mkdir()
    running = DaskCluster(tmp_path / "dask")
    yield running
    running.close()


@pytest.fixture
def project(tmp_path):
    from tests.support.project import Project

    return Project(tmp_path / "project")


@pytest.fixture
def hub():
    from tests.support.hub import Hub

    server = Hub()
    yield server
    server.close()


@pytest.fixture
def small_units(monkeypatch):
    """Cut inputs of a few kB as inputs of many MB are cut."""
    from tokenmill.inputs import units
    from tokenmill.parts import slices, waves

    monkeypatch.setattr(units, "RANGE_BYTES", {"parquet": 8_000, "jsonl": 8_000})
    monkeypatch.setattr(slices, "PART_TEXT_BYTES", 20_000)
    for module, names in (
        (units, ["WHOLE_SOURCE_BYTES", "GROUP_BYTES", "SMALL_FILE_BYTES", "FILE_WEIGHT"]),
        (waves, ["WHOLE_SOURCE_BYTES", "FIRST_WAVE_BYTES", "LARGEST_WAVE_BYTES"]),
        (slices, ["PROBE_BYTES"]),
    ):
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name) >> 9)
    monkeypatch.setattr(slices, "HEAD_PART_ENDS", tuple(end >> 9 for end in slices.HEAD_PART_ENDS))


@pytest.fixture
def quick_retries(monkeypatch):
    from tokenmill.run import runner
    from tokenmill.storage import retry

    monkeypatch.setattr(retry, "BACKOFF_SECONDS", (0.01,) * 4)
    monkeypatch.setattr(runner, "RETRY_SECONDS", [0.01])

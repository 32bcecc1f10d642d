import pytest

from tests.support.proxy import FaultProxy
from tokenmill.storage import retry


@pytest.fixture(scope="module")
def standing_proxy(s3_server):
    import s3fs

    proxy = FaultProxy(s3_server.port)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        s3fs.S3FileSystem.clear_instance_cache()
        yield proxy
    s3fs.S3FileSystem.clear_instance_cache()
    proxy.close()


@pytest.fixture
def proxy(standing_proxy, monkeypatch):
    """Stands between tokenmill and the S3 server. `s3_server.fs` goes around it."""
    monkeypatch.setattr(retry, "BACKOFF_SECONDS", (0.01,) * 3)
    yield standing_proxy
    standing_proxy.heal()

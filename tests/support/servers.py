"""Real servers on loopback, started as processes and stopped by their ids."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

BIN = Path(sys.executable).parent
# A server binds its port a while after we choose it. So each process has a block of its own, and all lie below
# 32768, where the kernel starts handing ports to other sockets.
_PORTS = cycle(range(12_000, 32_000)[os.getpid() % 200 * 100 :][:100])


def free_port():
    for port in islice(_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no free port")


def wait_for(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except OSError:
            pass
        time.sleep(0.05)
    raise TimeoutError(f"gave up waiting for {what}")


def listening(port):
    socket.create_connection(("127.0.0.1", port), timeout=1).close()
    return True


def answers(url):
    with urllib.request.urlopen(url, timeout=2) as reply:
        return reply.status == 200


def stop(process):
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


class S3Server:
    """moto, or SeaweedFS when TOKENMILL_TEST_S3=seaweedfs. Only SeaweedFS keeps its data over a restart."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.durable = os.environ.get("TOKENMILL_TEST_S3") == "seaweedfs"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret-key",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        self.command = self._seaweedfs() if self.durable else [BIN / "moto_server", "-H", "127.0.0.1", "-p"]
        if not self.durable:
            self.command.append(str(self.port))

    def _seaweedfs(self):
        keys = {"accessKey": "test", "secretKey": self.environment["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}", "-s3.port.iceberg=0"]
        for part in ("master", "volume", "filer"):
            ports += [f"-{part}.port={free_port()}", f"-{part}.port.grpc={free_port()}"]
        return [
            shutil.which("weed"), "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
            "-master.telemetry=false", "-master.peers=none", "-s3", f"-s3.config={self.folder / 's3.json'}",
            "-master.volumeSizeLimitMB=1024", "-volume.max=100", *ports,
        ]  # fmt: skip

    def start(self):
        environment = os.environ | {"GOMAXPROCS": "1"}  # SeaweedFS then idles on less of the tests' time
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(self.command, env=environment, stdout=log, stderr=log, cwd=self.folder)
        wait_for(lambda: listening(self.port), "the S3 server")

    def kill(self):
        self.process.kill()
        self.process.wait()


class DaskCluster:
    def __init__(self, folder):
        self.folder, self.workers, port = folder, [], free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("scheduler", "--port", str(port), "--dashboard-address", "127.0.0.1:0")

    def _start(self, *arguments, environment=None):
        command = [BIN / "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        with open(self.folder / "dask.log", "ab") as log:
            return subprocess.Popen(
                command, env=os.environ | (environment or {}), cwd=self.folder, stdout=log, stderr=log
            )

    def add_worker(self, **environment):
        options = "--nthreads", "1", "--no-nanny", "--dashboard-address", "127.0.0.1:0"
        self.workers.append(self._start("worker", self.address, *options, environment=environment))
        return self.workers[-1]

    def client(self, workers):
        from distributed import Client

        client = Client(self.address, set_as_default=False)
        wait_for(lambda: len(client.nthreads()) == workers, "the Dask workers")
        return client

    def close(self):
        for process in (*self.workers, self.scheduler):
            stop(process)

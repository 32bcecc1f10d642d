import gc
import subprocess
import sys
from itertools import islice
from pathlib import Path

import psutil
import pytest

from tests.loader.builds import counting, write_build
from tests.support.servers import wait_for
from tokenmill.loader import Loader, TokenStore


@pytest.fixture
def sharded(tmp_path):
    split = {"shard_tokens": 200, "offsets": [0, 20_000]}
    return write_build(tmp_path, counting(20_000), val={"tokens": counting(20_000), **split}, **split)


def test_a_dropped_reader_lets_go_of_its_files_without_the_garbage_collector(sharded):
    def held():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(sharded))]

    gc.disable()
    try:
        loader = Loader(sharded, "val", batch_size=4, seq_len=10)
        store = TokenStore(sharded)
        assert held()
        del loader, store
        assert not held()
        for batches in (1, None):
            list(islice(Loader(sharded, "val", batch_size=4, seq_len=10), batches))
            wait_for(lambda: not held(), "a read under way to end", 10)
    finally:
        gc.enable()


def test_a_blend_of_ten_holds_few_more_files_than_one_build(tmp_path):
    blend = {write_build(tmp_path / str(n), counting(n + 2000, n), shard_tokens=50): 1 for n in range(10)}
    before = psutil.Process().num_fds()
    batches = Loader(blend, batch_size=100, seq_len=4, order="shuffled")
    assert 0 < max(psutil.Process().num_fds() for _ in batches) - before <= 125


@pytest.mark.slow
def test_a_train_and_a_val_loader_fit_256_files(sharded):
    script = """
import resource, sys
from tokenmill.loader import Loader
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
program_s_own = [open(sys.executable, "rb") for _ in range(60)]
shape = {"batch_size": 50, "seq_len": 10, "boundaries": True}
for step, _ in enumerate(Loader(sys.argv[1], epochs=2, **shape)):
    if step % 4 == 0:
        assert sum(1 for _ in Loader(sys.argv[1], "val", **shape)) == 39
"""
    subprocess.run([sys.executable, "-c", script, sharded], check=True, cwd=Path(__file__).parents[2])

import pytest


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """The tests may themselves run under a launcher."""
    for name in ("RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)

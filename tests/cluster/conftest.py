import pytest
import threaded


@pytest.fixture(autouse=True)
def _no_cluster_of_the_users(monkeypatch, tmp_path):
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_AUTH_MODE", "CLUSTER_SPEC", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def cluster(monkeypatch):
    yield (cluster := threaded.Cluster(monkeypatch))
    survivors = [process for process in cluster.processes if not process.dead]
    for process in survivors:
        process.kill()
    assert not survivors

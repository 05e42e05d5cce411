"""`ovbatch.Client` with no server, over several jobs."""

import pyarrow as pa
import pytest

import ovbatch
from tests.support.tiny_models import tiny_llama


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("OVBATCH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OVBATCH_MODEL_CACHE", str(tmp_path / "models"))
    with ovbatch.Client() as client:
        yield client


@pytest.mark.slow
def test_a_checkpoint_overwritten_between_two_jobs_gives_its_new_scores(client, tmp_path):
    scores = []
    for seed in (1, 1, 2):
        model = str(tiny_llama(tmp_path / "checkpoint", seed=seed))
        job = client.submit([{"body": "some words"}], model=model, text_column="body", kind="score")
        scores += client.results(client.wait(job))["logprob"].to_pylist()
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0] != pytest.approx(scores[2])
    tiny_llama(tmp_path / "checkpoint", seed=1)
    mapped = client.map(pa.table({"text": ["some words"]}), model=model)
    assert mapped["logprob"].to_pylist() == pytest.approx(scores[:1])

    job = client.wait(client.submit([{"prompt": "a", "max_tokens": 500}], model=model))
    assert job.request_counts.failed == 1
    assert client.wait(client.retry(job, max_tokens=2)).request_counts.completed == 1

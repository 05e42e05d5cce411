import pytest

from ovbatch.diagnostics.selftest.checks import check_model
from ovbatch_worker.engines import device
from ovbatch_worker.engines.accuracy import cpu_engines, largest_drift, run_tasks
from ovbatch_worker.engines.base import EmbeddingTask
from tests.support.tiny_bert import tiny_bert


def taken_bytes():
    return sum(device._core().get_property("GPU", "GPU_MEMORY_STATISTICS").values())


@pytest.mark.parametrize(("precision", "labels", "tolerance"), [("exact", 0, 1e-6), ("half", 1, 0.01)])
def test_an_encoder_with_a_table_above_the_largest_allocation_answers_as_the_cpu(on_gpu, precision, labels, tolerance):
    engines, before = on_gpu(tiny_bert, precision, labels=labels, vocabulary_size=300_000), taken_bytes()
    engines.get("embedding")
    assert taken_bytes() - before == pytest.approx(engines.device.weight_bytes(engines.model), rel=0.05)
    (check,) = check_model(engines)
    assert (check.verdict, check.problem) == ("ok", "")
    assert check.drift < tolerance
    # On two streams, the same batches went wrong once their requests had been used before.
    tasks, cpu = [EmbeddingTask(tuple(range(n, n + 100))) for n in range(2, 10)], cpu_engines(engines)
    expected = run_tasks(cpu, tasks)
    for _ in range(20):
        assert largest_drift(cpu, tasks, expected, run_tasks(engines, tasks)) < tolerance

import pytest

from ovbatch_core.db.throughput import working_seconds


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        pytest.param([0, 900], 900, id="one slow shard"),
        pytest.param([0, 900, 1700, 2700], 2700, id="slow shards"),
        pytest.param([0, 15, 15, 15], 15, id="workers in step"),
        pytest.param([0, 15, 30, 30_000, 30_015], 45 + 60, id="stopped overnight"),
    ],
)
def test_the_time_left_is_estimated_without_a_pause(times, seconds):
    assert working_seconds(times) == seconds

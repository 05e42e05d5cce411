"""Engines in a memory that is too small for all of them."""

import weakref

import pytest

from ovbatch_core.domain.requests import CompletionRequest, Sampling, ScoreRequest
from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.accuracy import check_against_cpu
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.host_memory import cgroup_room
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.engines.memory import MemoryBudget
from ovbatch_worker.models.cache import prepare
from tests.support.tiny_models import tiny_llama
from tests.worker.engine_fixture import EngineFixture

ROOM_FOR_ONE, ROOM_FOR_TWO = 400_000_000, 850_000_000  # a tiny model's engine counts as a little over 300 MB


def test_the_least_recently_used_engine_is_dropped(tiny, minilm):
    budget = MemoryBudget(lambda: ROOM_FOR_TWO)
    language, embedder = (ModelEngines(bench.engines.model, Device(), budget) for bench in (tiny, minilm))
    tree, pipeline = weakref.ref(language.get("prefix_cache")), weakref.ref(language.get("pipeline"))
    assert language.get("prefix_cache") is tree()
    embedder.get("embedding")
    assert (tree() is not None, pipeline() is not None) == (True, False)


def test_two_kinds_of_work_take_turns_where_one_engine_fits(tiny, tiny_model, tmp_path):
    bench = EngineFixture(tiny_model, tmp_path)
    bench.engines = ModelEngines(bench.engines.model, Device(), MemoryBudget(lambda: ROOM_FOR_ONE))
    requests = [ScoreRequest("one", (" two",)), CompletionRequest(("one",), Sampling(max_tokens=5))] * 2
    cramped, roomy = bench.answer(*requests), tiny.answer(*requests)
    assert cramped[3].generations == roomy[3].generations
    assert cramped[2].likelihoods[0].logprob == pytest.approx(roomy[2].likelihoods[0].logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("membership", "folder", "names", "unlimited"),
    [
        ("0::/pod/box", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "3:cpu:/\n4:memory:/pod/box",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**62,
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_room_is_its_tightest_limit_less_what_cannot_be_dropped(
    tmp_path, membership, folder, names, unlimited
):
    (tmp_path / "self").write_text(membership)
    for group, limit in (("pod", 1000), ("pod/box", unlimited)):
        (tmp_path / folder / group).mkdir(parents=True)
        for name, content in ((names[0], limit), (names[1], 700), ("memory.stat", f"anon 500\n{names[2]} 200")):
            (tmp_path / folder / group / name).write_text(f"{content}\n")
    assert min(cgroup_room(tmp_path / "self", tmp_path)) == 500


def test_a_device_that_answers_otherwise_than_the_cpu_is_refused(tiny_model, tmp_path):
    """The wrong device is played by engines on other weights."""
    model, other = (prepare(str(f), tmp_path / "cache") for f in (tiny_model, tiny_llama(tmp_path / "other", seed=1)))
    wrong = ModelEngines(model, Device())
    wrong.build = ModelEngines(other, Device()).build
    with pytest.raises(ModelError, match="differs from the CPU"):
        check_against_cpu(wrong)
    check_against_cpu(ModelEngines(model, Device()))
    check_against_cpu(wrong)  # a device that has passed is not checked again


def test_a_step_shrinks_with_a_larger_model_but_stays_worth_taking():
    sizes = [Device(threads=1).step_tokens(count) for count in (10**6, 200 * 10**6, 70 * 10**9)]
    assert sizes == [512, 250, 128]
    assert Device("GPU").step_tokens(70 * 10**9) == 512

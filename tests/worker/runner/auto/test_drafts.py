"""Shards under `auto` against the same under `exact`. The draft has noisy weights, so that it changes decisions."""

import random
import string
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ovbatch_core.domain.jobs import ModelVersion
from ovbatch_core.domain.questions import YES_OR_NO, Question
from ovbatch_core.domain.rows import LENGTHS
from ovbatch_core.storage.job_files import JobFiles
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.engines.memory import MemoryBudget
from ovbatch_worker.inference.executor import Executor
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.runner.auto.jobs import MIN_JOB_ROWS, AutoJob
from ovbatch_worker.runner.auto.thresholds import SAMPLE_ROWS, is_audited
from ovbatch_worker.runner.shards import ActiveShard
from tests.support.command_line import CommandLine
from tests.support.job_fixture import JobFixture
from tests.support.tiny_models import replace_weights, tensors_of, tiny_classifier, tiny_llama

ROWS = 200
DECISIONS = ("best", "choice_is_greedy", "is_greedy", "label", "labels", "ranking", "completion")
DEVICE = Device(threads=1, cache_gb=0.002)


def texts(count, length, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def choices(count=ROWS):
    return [
        {"context": text, "choices": [text[0], text[1:3], text[3:6]], "gold": 0} for text in texts(count, length=12)
    ]


def noisy_llama(folder, noise):
    draw, tensors = np.random.default_rng(1), tensors_of(tiny_llama(folder))
    noisy = {
        name: each.astype("f4") * (1 + noise * draw.standard_normal(each.shape, "f4")) for name, each in tensors.items()
    }
    return replace_weights(folder, noisy)


MODELS = {
    "language": noisy_llama,
    "classifier": lambda folder, noise: tiny_classifier(folder, 3, lead=0, noise=noise),
    "multi-label": lambda folder, noise: tiny_classifier(
        folder, 2, lead=0, noise=noise, problem_type="multi_label_classification"
    ),
    "reranker": lambda folder, noise: tiny_classifier(folder, 1, noise=noise),
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    @cache
    def load(kind, noise=0.0):
        return ModelEngines(prepare(str(MODELS[kind](folder / f"{kind}-{noise}", noise)), folder / "cache"), DEVICE)

    return load


@pytest.fixture
def run(tmp_path):
    """The results and counts of a job, with each shard run as the runner does it."""

    def run_job(rows, exact, draft=None, *, auto_job=None, suspect=False, stop_early=False, **options):
        auto_job = auto_job or (draft and AutoJob(draft))
        job = jobs.submit(rows, options=options, precision="auto" if auto_job else "exact")
        version, executor = ModelVersion(job.model, job.precision, "any", None, exact.model.classifier), Executor()
        while lease := backend.shards.claim("worker", [version], job_id=job.id):
            rows = JobFiles(backend.storage, job.id).read_shard(lease)
            shard = ActiveShard(replace(lease, suspect=suspect), rows, exact, executor, auto_job)
            shard.submit({})
            while not shard.is_closed:
                executor.step()
                shard.review_drafts()
                if stop_early and 0 < shard.counts.finished < shard.shown_progress[0]:
                    shard.close()
                    stop_early = False
            assert shard.shown_progress[0] == shard.counts.finished
            backend.shards.commit([shard.write_results(backend.storage)])
        assert not stop_early, "no shard was stopped"
        return jobs.results(job := backend.jobs.get(job.id)), job.counts

    with CommandLine(tmp_path).backend() as backend:
        jobs = JobFixture(tmp_path, backend)
        yield run_job


def decisions(rows, results):
    found = [[result.get(name) for name in DECISIONS] for result in results]
    for row, result, own in zip(rows, results, found, strict=True):
        for lengths in row.get(LENGTHS) or ([list(map(len, row["choices"]))] if "choices" in row else []):
            own.append(np.argmax(np.divide(result["choice_logprobs"], lengths)))
    return found


def assert_drafts_are_corrected(run, rows, exact, draft, **options):
    (expected, plain), (drafted, _) = (run(rows, each, **options) for each in (exact, draft))
    results, counts = run(rows, exact, draft, **options)
    wanted = decisions(rows, expected)
    changed = sum(one != other for one, other in zip(wanted, decisions(rows, drafted), strict=True))
    assert decisions(rows, results) == wanted
    assert counts.auto.corrected == changed > 0
    assert counts.auto.drafted.total() == len(rows) > 2 * counts.auto.recomputed
    assert (counts.correct, counts.correct_normalized) == (plain.correct, plain.correct_normalized)
    first_pass = counts.computed_tokens - counts.auto.recomputed_tokens + counts.shared_tokens
    assert first_pass == plain.computed_tokens + plain.shared_tokens


@pytest.mark.parametrize("extra", [{}, {LENGTHS: [[10, 21, 30]]}], ids=["by characters", "by given lengths"])
def test_the_best_choice_raw_and_normalised(run, engines, extra):
    rows = [row | extra for row in choices()]
    assert_drafts_are_corrected(run, rows, engines("language"), engines("language", 0.01))


def test_is_greedy(run, engines):
    exact, contexts = engines("language"), [list(text.encode()) for text in texts(ROWS, 6)]
    planned = [LanguageTask((*context, 0), score_from=len(context), alternatives=2) for context in contexts]
    engine, likeliest = exact.get("prefix_cache"), {}
    for task in planned:
        engine.add(task)
    while engine.is_busy:
        likeliest |= {task: outcome.scores[0].alternatives for task, outcome in engine.step()}
    rows = [
        {"context": task.tokens[:-1], "continuation": [likeliest[task][index % 2][0]]}
        for index, task in enumerate(planned)
    ]
    assert_drafts_are_corrected(run, rows, exact, engines("language", 0.005))


def test_labels_with_and_without_calibration(run, engines):
    rows, exact = [{"text": text} for text in texts(ROWS, 8)], engines("language")
    questions = [Question("predicate", "Ok?", YES_OR_NO)]
    odds = [
        np.log(row["probabilities"]["yes"] / row["probabilities"]["no"])
        for row in run(rows, exact, questions=questions)[0]
    ]
    calibrated = {"questions": questions, "calibrate": True, "label_bias": (np.median(odds), 0)}
    assert_drafts_are_corrected(run, rows, exact, engines("language", 0.002), **calibrated)
    # Without the bias, one label wins by far.
    assert run(rows, exact, engines("language", 0.002), questions=questions)[1].auto.close == 0


@pytest.mark.parametrize("kind", ["classifier", "multi-label"])
def test_a_classifier_s_labels(run, engines, kind):
    assert_drafts_are_corrected(run, [{"text": text} for text in texts(ROWS, 8)], engines(kind), engines(kind, 0.03))


def test_the_order_of_a_ranking(run, engines):
    rows = [{"query": "q", "documents": texts(3, 8, seed)} for seed in range(ROWS)]
    assert_drafts_are_corrected(run, rows, engines("reranker"), engines("reranker", 0.02))


def test_a_shard_that_is_stopped_records_no_draft_that_was_not_judged(run, engines):
    rows = [{"text": text} for text in texts(ROWS, 8)]
    expected, _ = run(rows, engines("classifier"))
    results, counts = run(rows, engines("classifier"), engines("classifier", 9.0), stop_early=True)
    assert counts.auto.drafted.total() == counts.auto.recomputed
    assert decisions(rows, results) == decisions(rows, expected)


def test_an_answer_that_is_no_decision_is_exact(run, engines):
    rows = [
        {"prompt": "abc", "max_tokens": 3, "logprobs": 0},
        {"text": "abc"},
        *({"context": "a", "choices": ["b", "cd"], LENGTHS: each} for each in (None, [[1]], [[0, 1]], [["1", 2]])),
    ]
    for row in rows:
        _, counts = run([row] * ROWS, engines("language"), engines("language", 0.01))
        assert (counts.succeeded, counts.auto.exact_only, counts.auto.drafted) == (ROWS, {"no_decision": 1}, {})


def test_the_audit_finds_a_drift_that_the_sample_did_not_show(run, engines, caplog):
    exact, rows = engines("classifier"), [{"text": text} for text in texts(ROWS, 8)]
    run(rows, exact, auto_job=(auto_job := AutoJob(exact)))
    auto_job.draft_engines = engines("classifier", 9.0)
    results, counts = run(rows, exact, auto_job=auto_job)
    assert 0 < counts.auto.missed <= counts.auto.audited == sum(map(is_audited, range(ROWS)))
    assert "the audit found a changed decision at line" in caplog.text
    assert decisions(rows, results) == decisions(rows, run(rows, exact)[0])


def test_drafting_stops_where_it_cannot_pay(run, engines):
    exact, draft, rows = engines("language"), engines("language", 0.01), choices(MIN_JOB_ROWS)
    assert run(rows[:SAMPLE_ROWS], exact, draft)[1].auto.exact_only == {"small_job": SAMPLE_ROWS}
    assert run(rows, exact, auto_job=AutoJob(None))[1].auto.exact_only == {"no_faster_arithmetic": MIN_JOB_ROWS}
    assert run(rows, exact, draft, suspect=True)[1].auto.exact_only == {"fault": MIN_JOB_ROWS}
    auto_job, rows = AutoJob(engines("classifier", 9.0)), [{"text": text} for text in texts(ROWS, 8)]
    first, second = (run(rows, engines("classifier"), auto_job=auto_job)[1].auto for _ in range(2))
    assert (first.exact_only, second.exact_only) == ({}, {"too_close": ROWS})


def test_engines_that_do_not_fit_together_take_few_turns(run, engines):
    budget = MemoryBudget(lambda: 400_000_000)
    exact, draft = (ModelEngines(engines("classifier", noise).model, DEVICE, budget) for noise in (0.0, 0.03))
    auto_job, rows = AutoJob(draft), [{"text": text} for text in texts(ROWS, 8)]
    reasons = [run(rows, exact, auto_job=auto_job)[1].auto.exact_only for _ in range(4)]
    assert reasons == [{}, {}, {}, {"memory": ROWS}]


def test_a_draft_that_overflows_is_computed_in_float32(run, engines):
    exact, rows = engines("language"), choices(MIN_JOB_ROWS)
    results, counts = run(rows, exact, engines("language", float("nan")))
    assert counts.auto.exact_only == {"fault": MIN_JOB_ROWS}
    assert decisions(rows, results) == decisions(rows, run(rows, exact)[0])


def test_a_job_whose_draft_cannot_be_compiled_runs_in_float32(run, engines, caplog):
    class Uncompilable(ModelEngines):
        def build(self, kind, cache_tokens):
            raise RuntimeError("no kernel for this type")

    rows, exact = choices(MIN_JOB_ROWS), engines("language")
    results, counts = run(rows, exact, Uncompilable(exact.model, DEVICE))
    assert decisions(rows, results) == decisions(rows, run(rows, exact)[0])
    assert counts.auto.exact_only == {"fault": MIN_JOB_ROWS}
    assert caplog.text.count("no kernel for this type") == 1

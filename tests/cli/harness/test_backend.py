"""The `LM` class: resuming, one fingerprint, sampling, the cluster, and what it refuses."""

import numpy as np
import psutil
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model, model_registry

from ovbatch.harness.lm import OvbatchLM
from ovbatch_core.errors import OvbatchError, UsageError
from tests.support.command_line import wait_until
from tests.support.tiny_models import tiny_llama


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


SCORES = requests(("the cat", " sat"), ("the cat", " ran"))
SAMPLES = requests(*[("the cat", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 8})] * 3)


def test_it_is_registered_beside_the_built_in_backends_and_takes_the_harness_defaults(tiny):
    defaults = {"device": "cuda:0", "batch_size": 1, "max_batch_size": None}
    with get_model("ovbatch").create_from_arg_string(f"pretrained={tiny}", defaults) as model:
        assert model.max_length == 128
        assert model.loglikelihood_rolling(requests(("",))) == [0]
    assert "hf" in model_registry


def test_after_a_crash_finished_jobs_are_reused_until_an_evaluation_ends_well(tiny, cli):
    children = psutil.Process().children()
    with pytest.raises(ZeroDivisionError), OvbatchLM(tiny, device="cuda:0") as crashed:  # noqa: PT012
        scores = crashed.loglikelihood(SCORES)
        raise ZeroDivisionError
    assert psutil.Process().children() == children
    with OvbatchLM(tiny) as resumed:
        assert resumed.loglikelihood(SCORES) == scores
        assert psutil.Process().children() == children
    assert resumed.get_model_info() == crashed.get_model_info()
    with OvbatchLM(tiny) as later:
        assert later.loglikelihood(SCORES) == scores
    with cli.backend() as backend:
        assert [job.total for job in backend.jobs.newest()] == [1, 1]


def test_repeats_are_sampled_apart_and_the_same_seed_samples_them_again(tiny):
    with OvbatchLM(tiny) as model:
        first, second = model.generate_until(SAMPLES), model.generate_until(SAMPLES)
    assert len({*first, *second}) == 6
    with OvbatchLM(tiny) as model:
        assert model.generate_until(SAMPLES) == first


def test_auto_drafts_a_document_with_one_context_and_scores_the_others_exactly(tiny, cli, monkeypatch):
    monkeypatch.setenv("OVBATCH_DRAFT_PRECISION", "int8")
    choices = [[(f"{number} is", " ab"), (f"{number} is", " cé")] for number in range(70)]
    contexts = [[(f"{number} a", " is"), (f"{number} b", " is")] for number in range(40)]
    asked = [
        Instance("loglikelihood", {}, pair, index, ("task", number, 1))
        for number, document in enumerate(choices + contexts)
        for index, pair in enumerate(document)
    ]
    with OvbatchLM(tiny, precision="auto") as model:
        scores = np.array(model.loglikelihood(asked))
        drafted, undrafted = (cli.status(job)["auto"] for job in model.get_model_info()["ovbatch_jobs"])
        # One document with many contexts is exact.
        exact = np.array(model.loglikelihood(requests(*(each.args for each in asked))))
    assert (drafted["drafted"], undrafted["exact_only"]) == ({"int8": 70}, {"no_decision": 80})
    assert list(scores[:, 1]) == list(exact[:, 1])
    for lengths in ([1, 1], [2, 3]):
        best, expected = ((each[:, 0].reshape(-1, 2) / lengths).argmax(axis=1) for each in (scores, exact))
        assert list(best) == list(expected)
    np.testing.assert_allclose(scores[140:], exact[140:], atol=1e-3)


def test_a_row_that_fails_stops_the_evaluation(tiny):
    with OvbatchLM(tiny, prefix_token_id=9999) as model, pytest.raises(OvbatchError, match=r"1 of the 2 rows.*9999"):
        model.loglikelihood(requests(("", "the"), ("the", " cat")))


def test_a_cluster_answers_under_its_own_name_for_the_model_and_may_not_change_it(
    tiny, cluster_cli, monkeypatch, tmp_path
):
    with OvbatchLM(tiny) as embedded:
        expected = embedded.loglikelihood(SCORES)
    cluster_cli("db", "upgrade")
    for name, value in cluster_cli.environment.items():
        monkeypatch.setenv(name, value)
    worker = cluster_cli.start("worker", "--model", f"served={tiny}")
    with OvbatchLM("served", tokenizer=tiny) as model:
        assert model.max_length == 128
        assert model.loglikelihood(SCORES) == expected
        assert model.get_model_info()["model_fingerprint"] == embedded.get_model_info()["model_fingerprint"]
        worker.terminate()
        wait_until(lambda: worker.poll() is not None, "the worker to stop")
        cluster_cli.start("worker", "--model", f"served={tiny_llama(tmp_path / 'other', seed=1)}")
        with pytest.raises(OvbatchError, match="served changed during the evaluation"):
            model.loglikelihood(SCORES[:1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"load_in_4bit": True}, "load_in_4bit=True is not supported; the backend takes pretrained"),
        ({"dtype": "bfloat16"}, "choose the arithmetic with precision="),
        ({"max_length": 129}, "takes 128"),
        ({"enable_thinking": True}, "needs think_end_token"),
        ({"think_end_token": 1}, "is a special token"),
        ({"tokenizer": "./nowhere"}, "the tokenizer of ./nowhere cannot be read"),
    ],
)
def test_a_model_argument_that_cannot_be_honoured_is_refused_by_name(tiny, arguments, message):
    with pytest.raises(UsageError, match=message):
        OvbatchLM(tiny, **arguments)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("generate_until", ("a", {"num_beams": 4, "max_gen_toks": 4}), "num_beams=4 is not supported"),
        ("generate_until", ("a", {}), "max_gen_toks is 256 and max_length is 128"),
        ("generate_until", ("a", {"temperature": 9, "max_gen_toks": 4}), '"temperature" is 9'),
        ("loglikelihood", ("a", ""), 'the continuation "" after "a" has 0 tokens'),
        ("loglikelihood", ("a", "b" * 129), "has 129 tokens, and needs from 1 to 128"),
        ("loglikelihood", ("", ""), "neither a context nor a continuation"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused_before_any_work(tiny, cli, method, arguments, message):
    with OvbatchLM(tiny) as model, pytest.raises(UsageError, match=message):
        getattr(model, method)(requests(arguments))
    with cli.backend() as backend:
        assert backend.jobs.newest() == []


def test_a_chat_needs_a_template(tiny):
    with OvbatchLM(tiny) as model, pytest.raises(UsageError, match="has no chat template"):
        model.apply_chat_template([{"role": "user", "content": "Hello"}])

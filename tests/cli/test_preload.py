"""`ovbatch run` compiles the model that it ran last while it reads a small input."""

import pytest

from ovbatch.connections.preload import preload_for
from ovbatch.connections.submission import Submission
from ovbatch_core.settings import read_settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.process.config import Preload
from ovbatch_worker.runner.preload import Preloader
from tests.support.tiny_models import tiny_llama

PLAIN, SCORE = {"prompt": "a"}, {"context": "a", "continuation": " the"}


@pytest.mark.parametrize(
    ("rows", "kind"),
    [([PLAIN], "pipeline"), ([PLAIN, SCORE], "prefix_cache"), ([PLAIN | {"logprobs": 1}], "prefix_cache")],
)
def test_the_engine_that_the_rows_need_is_compiled(cli, tiny_model, rows, kind):
    model = prepare(tiny_model, read_settings().model_cache)
    sent = preload_for(Submission(cli.folder / cli.write(rows), model=tiny_model), Device(), None).model_dump_json()
    preloader = Preloader(Preload.model_validate_json(sent))
    assert preloader.engines_for(model, Device(threads=1)) is None
    assert list(filter(preloader.engines_for(model, Device()).is_loaded, ["pipeline", "prefix_cache"])) == [kind]


def test_nothing_is_compiled_for_a_cluster_an_unknown_model_or_a_bad_row(cli, tiny_model, monkeypatch):
    def preload(row, model):
        return preload_for(Submission(cli.folder / cli.write([row]), model=model), Device(), None)

    prepare(tiny_model, read_settings().model_cache)
    assert preload(PLAIN, "no/such-model") is preload(PLAIN | {"max_tokens": "many"}, tiny_model) is None
    monkeypatch.setenv("OVBATCH_BROKER_URL", "redis://127.0.0.1:1")
    assert preload(PLAIN, tiny_model) is None


def test_a_checkpoint_that_was_overwritten_answers_and_not_the_one_that_was_preloaded(cli):
    def logprob(name, seed):
        return cli.run([SCORE], tiny_llama(cli.folder / name, seed=seed))[0]["logprob"]

    assert logprob("model", seed=1) != logprob("model", seed=2) == pytest.approx(logprob("other", seed=2))


def test_standard_input_is_left_unread_even_beside_a_file_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-").touch()
    monkeypatch.setattr("sys.stdin", None)
    assert preload_for(Submission("-", model="any"), Device(), None) is None

"""A model is prepared once, whole, and again when its files change."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import list_prepared, prepare, remove_prepared
from ovbatch_worker.models.convert import prepare as conversion
from tests.support.tiny_models import logits, tiny_llama, write_json

PREPARE = """
import sys, pathlib
from ovbatch_worker.models.cache import prepare
print(prepare(sys.argv[1], pathlib.Path(sys.argv[2])).folder)
"""


def start(script: str, checkpoint: Path, cache: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", script, str(checkpoint), str(cache)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_facts_describe_the_model(checkpoint, cache):
    write_json(checkpoint / "generation_config.json", {"eos_token_id": [5, 7], "temperature": 0.6})
    model = prepare(str(checkpoint), cache)
    assert (model.kind, model.architecture, model.width) == ("language", "llama", 32)
    assert (model.max_length, model.vocabulary_size, model.end_tokens) == (128, 320, {1, 5, 7})
    assert model.kv_values_per_token == 2 * 2 * 1 * 16
    assert model.parameter_count == 320 * 32 + 32 + 2 * (2 * 32 + 2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32)
    assert "temperature" not in (model.folder / "generation_config.json").read_text()


def test_progress_goes_to_standard_error_and_only_the_first_time(checkpoint, cache, capfd):
    prepare(str(checkpoint), cache)
    first = capfd.readouterr()
    assert first.out == ""
    assert "building the graph" in first.err
    prepare(str(checkpoint), cache)
    assert capfd.readouterr() == ("", "")


def test_a_prepared_model_is_found_without_slow_imports(checkpoint, cache):
    model = prepare(str(checkpoint), cache)
    report = "print({'openvino', 'transformers', 'huggingface_hub', 'numpy', 'rich'} & set(sys.modules))"
    assert start(PREPARE + report, checkpoint, cache).communicate() == (f"{model.folder}\nset()\n", "")


def test_half_precision_shares_the_exact_files(checkpoint, cache):
    exact, half = prepare(str(checkpoint), cache), prepare(str(checkpoint), cache, precision="half")
    assert (half.folder, half.fingerprint, half.precision) == (exact.folder, exact.fingerprint, "half")


def test_the_fingerprint_follows_the_models_files_and_nothing_else(checkpoint, cache, tmp_path):
    first = prepare(str(checkpoint), cache)
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    write_json(copy / "trainer_state.json", {"step": 5})
    assert prepare(str(copy), cache) == first
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    assert prepare(str(copy), cache).fingerprint != first.fingerprint


def test_a_checkpoint_overwritten_in_place_gives_new_scores_even_with_its_old_times(checkpoint, cache, tmp_path):
    old = prepare(str(checkpoint), cache)
    retrained = tiny_llama(tmp_path / "retrained", seed=1)
    for path in checkpoint.glob("*.safetensors"):
        before = path.stat()
        path.write_bytes((retrained / path.name).read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    new = prepare(str(checkpoint), cache)
    assert not np.allclose(logits(new), logits(old))
    assert np.array_equal(logits(new), logits(prepare(str(retrained), tmp_path / "other")))
    assert [(entry.model, entry.is_current) for entry in list_prepared(cache)] == [(new, True), (old, False)]


def test_a_checkpoint_that_changes_while_it_is_read_is_not_kept(checkpoint, cache, monkeypatch):
    save_graph = conversion.save_graph

    def save_while_training_goes_on(*arguments, **options):
        tiny_llama(checkpoint, seed=1)
        save_graph(*arguments, **options)

    monkeypatch.setattr(conversion, "save_graph", save_while_training_goes_on)
    with pytest.raises(ModelError, match="changed while it was read"):
        prepare(str(checkpoint), cache)
    assert not list(cache.glob("*/prepared.json"))


def test_two_processes_at_once_prepare_it_once(checkpoint, cache):
    both = [start(PREPARE, checkpoint, cache) for _ in range(2)]
    (first, first_log), (second, second_log) = (process.communicate() for process in both)
    assert first == second == f"{prepare(str(checkpoint), cache).folder}\n"
    assert (first_log + second_log).count("building the graph") == 1


def test_a_killed_preparation_leaves_nothing_that_looks_ready(checkpoint, cache):
    die_after_saving_the_graph = """
import os
from ovbatch_worker.models.convert import prepare as conversion
conversion.write_tokenizer = lambda *_, **__: os.kill(os.getpid(), 9)
"""
    process = start(die_after_saving_the_graph + PREPARE, checkpoint, cache)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert len(list(cache.glob(".*.unfinished/openvino_model.bin"))) == 1
    assert list_prepared(cache) == []

    assert (prepare(str(checkpoint), cache).folder / "tokenizer.json").exists()
    assert not list(cache.glob(".*.unfinished"))


def test_removing_keeps_files_that_another_name_uses(checkpoint, cache, tmp_path):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    model = prepare(str(checkpoint), cache)
    prepare(str(copy), cache)
    assert remove_prepared(str(checkpoint), cache) == 0
    [entry] = list_prepared(cache)
    assert (entry.source, entry.model) == (str(copy), model)

    shutil.rmtree(copy)
    assert remove_prepared(str(copy), cache) == entry.disk_bytes
    assert not model.folder.exists()
    with pytest.raises(ModelError, match="is not in the model cache"):
        remove_prepared(str(copy), cache)


def test_a_record_that_another_process_removes_meanwhile_is_passed_over(checkpoint, cache):
    model = prepare(str(checkpoint), cache)
    (cache / "sources" / "listed-but-gone.json").symlink_to("nowhere")
    assert [entry.model for entry in list_prepared(cache)] == [model]
    assert remove_prepared(str(checkpoint), cache) > 0


def test_a_model_is_prepared_where_links_are_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    folder = tiny_llama(tmp_path / "tiny")
    linked, files = prepare(str(folder), tmp_path / "first"), sorted(folder.iterdir())
    monkeypatch.setattr(Path, "symlink_to", refuse)
    model = prepare(str(folder), tmp_path / "second")
    assert (model.folder / "openvino_model.bin").read_bytes() == (linked.folder / "openvino_model.bin").read_bytes()
    assert sorted(folder.iterdir()) == files

"""A model gets the tokens that its tokenizer.json states, whichever class its tokenizer_config.json names."""

import json
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers
from transformers import AutoTokenizer, BertTokenizer

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import list_prepared, prepare, record_of, remove_prepared
from ovbatch_worker.models.convert.tokenizer import check_round_trip
from ovbatch_worker.models.sources.resolve import Source
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.support.tiny_models import byte_tokenizer, sentencepiece_tokenizer, tiny_llama, write_json

TEXT = "the theme of <unk> 1234,\nnaïve 🙂"


def misnamed(folder, tokenizer_class, tokenizer=None):
    tiny_llama(folder, tokenizer=tokenizer)
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text()) | {"tokenizer_class": tokenizer_class})
    return folder


def stated_tokens(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


def with_other_splits():
    saved = byte_tokenizer()
    steps = [pre_tokenizers.Split(" ", "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    saved.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return saved


@pytest.mark.parametrize(
    ("name", "make"), [("LlamaTokenizerFast", byte_tokenizer), ("GPT2Tokenizer", with_other_splits)]
)
def test_the_steps_of_the_file_are_followed(tmp_path, cache, name, make):
    folder = misnamed(tmp_path / "model", name, make())
    ours = Tokenizer(prepare(str(folder), cache))
    assert ours.encode(TEXT) == stated_tokens(folder)
    assert b"".join(map(ours.token_bytes, ours.encode(TEXT))).decode() == TEXT
    assert (ours.prefix_token, ours.adds_leading_space) == (0, False)


def test_so_are_they_where_the_guessed_class_cannot_encode_at_all(tmp_path, cache):
    folder = tiny_llama(tmp_path / "model")
    (folder / "tokenizer_config.json").unlink()
    assert Tokenizer(prepare(str(folder), cache)).encode(TEXT) == stated_tokens(folder)


def test_the_harness_gets_the_same_tokens(tmp_path):
    pytest.importorskip("lm_eval")
    from ovbatch.harness.model_info import TokenizerOptions, describe_served

    folder = misnamed(tmp_path / "model", "LlamaTokenizerFast")
    assert describe_served(str(folder), TokenizerOptions()).tokenizer.encode(TEXT) == stated_tokens(folder)


def test_a_tokenizer_that_loses_spaces_is_refused(tmp_path, cache):
    saved = byte_tokenizer()
    saved.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(ModelError, match="turns 'the cat sat on the mat' into 'thecatsatonthemat'"):
        prepare(str(tiny_llama(tmp_path / "model", tokenizer=saved)), cache)


@pytest.mark.parametrize("letters", ["abcdefghijklmnopqrstuvwxyz", "東京"])
@pytest.mark.parametrize("decoder", [decoders.WordPiece(), None])
def test_an_uncased_wordpiece_tokenizer_is_accepted_unless_it_drops_letters(letters, decoder):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    backend = BertTokenizer(vocab={piece: token for token, piece in enumerate(pieces)}).backend_tokenizer
    backend.decoder = decoder
    check_round_trip("it", backend, pytest.fail)
    backend.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex("[a-z]"), "")
    with pytest.raises(ModelError, match="turns"):
        check_round_trip("it", backend, pytest.fail)


def test_a_vocabulary_that_lacks_some_bytes_draws_a_warning():
    whole, warnings = byte_tokenizer().backend_tokenizer, []
    check_round_trip("it", whole, pytest.fail)
    whole.model = tokenizers.models.BPE(
        {piece: token for piece, token in whole.get_vocab().items() if piece != "ð"}, []
    )
    check_round_trip("it", whole, warnings.append)
    assert ["🦀" in warning for warning in warnings] == [True]


def as_format_1(folder, cache):
    """Format 1 had the hash of the files for a fingerprint, and the tokenizer as transformers loads it."""
    model = prepare(str(folder), cache)
    (digest,) = Source.load(record_of(cache, Source(str(folder)))).fingerprints
    old = replace(model, folder=model.folder.rename(cache / f"{digest}-v1-exact"), fingerprint=digest)
    old.save()
    AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(old.folder / "tokenizer.json"))
    return old


def test_a_model_that_format_1_got_right_keeps_its_files_and_fingerprint(tmp_path, cache, capsys):
    folder = tiny_llama(tmp_path / "model", tokenizer=sentencepiece_tokenizer())
    old = as_format_1(folder, cache)
    capsys.readouterr()
    assert prepare(str(folder), cache) == prepare(str(folder), cache) == old
    assert capsys.readouterr().err == ""
    assert prepare(str(folder), tmp_path / "empty cache").fingerprint == old.fingerprint


def test_a_model_that_format_1_got_wrong_is_prepared_again_under_a_new_fingerprint(tmp_path, cache, capsys):
    folder = misnamed(tmp_path / "model", "LlamaTokenizerFast")
    old = as_format_1(folder, cache)
    spaceless = tokenizers.Tokenizer.from_file(str(old.folder / "tokenizer.json"))
    spaceless.pre_tokenizer = pre_tokenizers.Metaspace()
    spaceless.save(str(old.folder / "tokenizer.json"))

    new = prepare(str(folder), cache)
    assert "prepared it wrongly" in capsys.readouterr().err
    assert Tokenizer(new).encode(TEXT) == stated_tokens(folder)
    assert new.fingerprint != old.fingerprint
    assert [entry.model for entry in list_prepared(cache)] == [new]
    remove_prepared(str(folder), cache)
    assert not list(cache.glob("*/prepared.json"))

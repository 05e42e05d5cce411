"""Reuse, pieces and token counts, through the installed command and real models."""

import os
import re
import subprocess
from itertools import pairwise

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support.command_line import PROGRAM, parse_jsonl
from tests.support.job_fixture import jsonl
from tests.support.real_models import MINILM, SMOLLM


def tokenizer_of(model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def test_an_edited_corpus_costs_only_its_edits(cli):
    texts = [f"Note {number} is about the tide." for number in range(100)]
    before = cli.run([{"id": number, "text": text} for number, text in enumerate([*texts, texts[3]])], MINILM)
    (first,) = cli.jobs()
    assert (first["repeated_rows"], before[100]["embedding"]) == (1, before[3]["embedding"])

    texts[40] = "This one was written anew."
    table = "key\tbody\n" + "".join(f"{number}\t{texts[number]}\n" for number in reversed(range(100)))
    flags = ("--model", MINILM, "--text-column", "body", "--id-column", "key", "--reuse", first["id"])
    done = cli("run", "-", *flags, stdin=table)
    after = parse_jsonl(done.stdout)[::-1]
    assert [n for n in range(100) if after[n]["embedding"] != before[n]["embedding"]] == [40]
    assert "99 rows from an earlier job" in done.stderr

    cli("delete", first["id"])
    (second,) = cli.jobs()
    assert second["computed_tokens"] == len(tokenizer_of(MINILM).encode(texts[40]))
    assert parse_jsonl(cli("results", second["id"], "--changed-only").stdout) == [after[40]]


def test_a_result_of_another_model_is_not_reused(cli, job_fixture):
    made_up = job_fixture.run([{"text": "a"}])
    (result,) = cli.run([{"text": "a"}], MINILM, "--reuse", made_up.id)
    assert len(result["embedding"]) == 384


def test_pieces_cover_their_text_and_each_is_embedded_as_it_would_be_alone(cli):
    texts = [
        " ".join(f"On day {day} the unbelievably slow ferry left Ærøskøbing." for day in range(40)),
        "  Short. ",
        "潮の満ち引きは月の引力による🙂" * 12,
        "antidisestablishmentarianism-" * 20,
    ]
    results = cli.run([{"text": text} for text in texts], MINILM, "--chunk", 32, "--overlap", 6)
    pieces, tokenizer = [], tokenizer_of(MINILM)
    for text, result in zip(texts, results, strict=True):
        spans = [(chunk["start"], chunk["end"]) for chunk in result["chunks"]]
        assert (spans[0][0], spans[-1][1], result["truncated"]) == (0, len(text), False)
        assert all(one[0] < following[0] < one[1] < following[1] for one, following in pairwise(spans))
        pieces += [text[start:end] for start, end in spans]
    assert max(len(tokenizer.encode(piece, add_special_tokens=False)) for piece in pieces) == 32
    alone = [result["embedding"] for result in cli.run([{"text": piece} for piece in pieces], MINILM)]
    in_pieces = [chunk["embedding"] for result in results for chunk in result["chunks"]]
    np.testing.assert_allclose(in_pieces, alone, atol=1e-5)


def test_check_counts_tokens_and_finds_the_rows_that_will_not_fit(cli):
    prompts = ["The sky is", "Two and two make"]
    path = cli.write([{"prompt": prompts[0]}, {"prompt": "tide " * 9000}, {"prompt": prompts[1]}, {"prompt": [10**6]}])
    report = cli("check", path, "--model", SMOLLM, "--max-tokens", 5, status=3).stdout
    tokens = sum(len(tokenizer_of(SMOLLM).encode(prompt)) for prompt in prompts)
    assert "2 of 4 rows can run" in report
    assert f"{tokens} in, at most 10 out" in report
    assert re.search(r'line 2: "prompt" has 9,00\d tokens and the model takes 8,192', report)
    assert "1 context_length_exceeded, 1 invalid_token" in report
    assert not (cli.folder / "home").exists()


@pytest.mark.parametrize(("flags", "status"), [((), 3), (("--strict",), 2), (("--strict", "--limit", 1), 0)])
def test_check_needs_no_model_and_its_status_tells_the_verdict(cli, flags, status):
    done = cli("check", "-", *flags, stdin=jsonl([{"prompt": "a", "max_token": 1}, {"prompt": ""}]), status=status)
    assert 'did you mean the option "max_tokens"' in done.stderr
    assert ('line 2: "prompt" is empty' in done.stdout + done.stderr) == bool(status)


def test_the_output_is_not_the_file_behind_standard_input(cli):
    path = cli.write([{"text": "a"}])
    with path.open() as stream:
        line, environment = [PROGRAM, "run", "-", "-m", MINILM, "-o", path], os.environ | cli.environment
        done = subprocess.run(line, stdin=stream, capture_output=True, text=True, env=environment)
    assert (done.returncode, path.read_text()) == (2, '{"text": "a"}\n')

"""Runs the cases through `ovbatch run`, all kinds mixed in one job, and compares with reference values."""

import math

import numpy as np
import pytest

from tests.reference import TOLERANCE, cases

GREEDY = {"max_tokens": cases.NEW_TOKENS, "temperature": 0}


def check_openai_rows(cli, model, reference, *flags):
    chats = cases.CHATS if reference["chats"] else []
    groups = {
        "echo": [{"prompt": text, "echo": True, "max_tokens": 0, "logprobs": 5} for text in cases.TEXTS],
        "plain": [{"prompt": prompt, **GREEDY} for prompt in cases.PROMPTS],
        "scored": [{"prompt": prompt, "logprobs": 2, **GREEDY} for prompt in cases.PROMPTS],
        "penalised": [{"prompt": cases.PENALISED_PROMPT, **options, **GREEDY} for options in cases.PENALTIES],
        "chat": [{"messages": messages, **GREEDY} for messages in chats],
    }
    rows = [
        {"custom_id": f"{group} {index}", "url": f"/v1/{'chat/' * (group == 'chat')}completions", "body": body}
        for group, bodies in groups.items()
        for index, body in enumerate(bodies)
    ]
    lines = cli.run(rows, model, *flags)
    assert [line["custom_id"] for line in lines] == [row["custom_id"] for row in rows]

    def answers(group, expected):
        bodies = [line["response"]["body"] for line in lines if line["custom_id"].startswith(group)]
        return zip(bodies, expected, strict=True)

    for (body, expected), text in zip(answers("echo", reference["echoes"]), cases.TEXTS, strict=True):
        assert body["choices"][0]["text"] == text
        _check_echo(body["choices"][0]["logprobs"], expected)
    for group, name in [("plain", "completions"), ("scored", "completions"), ("penalised",) * 2, ("chat", "chats")]:
        for body, expected in answers(group, reference[name]):
            (choice,) = body["choices"]
            assert (choice["message"]["content"] if group == "chat" else choice["text"]) == expected["text"]
            assert choice["finish_reason"] == expected["finish_reason"]
            assert body["usage"]["prompt_tokens"] == expected["prompt_tokens"]
            assert body["usage"]["completion_tokens"] == len(expected["logprobs"])
            if group == "scored":
                assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"], abs=TOLERANCE)


def _check_echo(logprobs, expected):
    assert logprobs["token_logprobs"][0] is None
    assert logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected["logprobs"], abs=TOLERANCE)
    for index, top in enumerate(logprobs["top_logprobs"][1:]):
        assert top[logprobs["tokens"][index + 1]] == logprobs["token_logprobs"][index + 1]
        assert len(top) in (5, 6)
        best = sorted(top.values(), reverse=True)[:5]
        assert best == pytest.approx(expected["top_logprobs"][index], abs=TOLERANCE)
        for text, logprob in zip(expected["top_texts"][index], expected["top_logprobs"][index], strict=True):
            # transformers decodes each part of a character to the same mark, so those can't be matched by name.
            if "\ufffd" not in text:
                assert top[text] == pytest.approx(logprob, abs=TOLERANCE)


def check_plain_rows(cli, model, reference, *flags, with_long_text=True):
    texts = [*cases.TEXTS, cases.LONG_TEXT] if with_long_text else cases.TEXTS
    rows = [
        {"context": cases.STORY, "choices": [continuation for _, continuation in cases.PAIRS[:2]]},
        {"prompt": cases.PROMPTS[0], **GREEDY},
        *({"context": context, "continuation": continuation} for context, continuation in cases.PAIRS),
        *({"text": text} for text in texts),
    ]
    choices, completion, *rest = cli.run(rows, model, *flags)
    pairs, wholes = rest[: len(cases.PAIRS)], rest[len(cases.PAIRS) :]
    assert completion["completion"] == reference["completions"][0]["text"]
    for result, (logprob, is_greedy) in zip(pairs, reference["pairs"], strict=True):
        assert result["logprob"] == pytest.approx(logprob, abs=TOLERANCE * result["scored_tokens"])
        assert result["is_greedy"] == is_greedy
    assert {result["is_greedy"] for result in pairs} == {True, False}
    expected = [logprob for logprob, _ in reference["pairs"][:2]]
    assert choices["choice_logprobs"] == pytest.approx(expected, abs=TOLERANCE * min(choices["choice_tokens"]))
    assert choices["best"] == np.argmax(expected)
    for result, logprob in zip(wholes, reference["whole_texts"], strict=with_long_text):
        assert result["logprob"] == pytest.approx(logprob, abs=TOLERANCE * min(result["scored_tokens"], 100))
        assert result["perplexity"] == pytest.approx(math.exp(-logprob / result["scored_tokens"]), rel=TOLERANCE)


def check_embeddings(cli, model, reference, *flags):
    results = cli.run([{"text": text} for text in cases.TO_EMBED], model, *flags)
    for result, expected in zip(results, reference["vectors"], strict=True):
        assert np.linalg.norm(result["embedding"]) == pytest.approx(1, abs=1e-5)
        assert np.dot(result["embedding"], expected) > 0.9999
    assert [result["truncated"] for result in results] == [text is cases.LONG_TEXT for text in cases.TO_EMBED]

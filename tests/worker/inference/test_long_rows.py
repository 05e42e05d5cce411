"""A long text is tokenised in pieces and only as far as the model reads it, with the tokens of the whole text."""

import random

import pytest
import tokenizers

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    Sampling,
    ScoreRequest,
    TextRequest,
)
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.inference import limits
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.piecewise_tokenizer import PIECE_CHARACTERS
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.support.tiny_models import sentencepiece_tokenizer, tiny_llama

UNITS = ["the ", "harbour", " ", "\n", "12345", "é", "東京", "🦀", "a", "=", "he", "</s>", "[SEP]", "it's, ", "\0"]


def mixed(seed):
    """Words, and runs of one unit that are longer than what two pieces share."""
    pick = random.Random(seed)
    return "".join(pick.choice(UNITS) * pick.choice([*[1] * 200, 2, 7, 2500]) for _ in range(3000))[:70_000].ljust(
        70_000, "x"
    )


TEXTS = {"mixed": mixed(0), "other": mixed(1), "one word": "he" * 35_000, "spaces": f"a{' ' * 70_000}b"}


@pytest.fixture(scope="module", params=["smollm", "minilm", "sentencepiece"])
def model(request, tmp_path_factory):
    if request.param != "sentencepiece":
        return request.getfixturevalue(request.param).engines.model
    folder = tmp_path_factory.mktemp("sentencepiece")
    return prepare(str(tiny_llama(folder / "model", tokenizer=sentencepiece_tokenizer())), folder / "cache")


def whole_tokenizer(model):
    return tokenizers.Tokenizer.from_file(str(model.folder / "tokenizer.json"))


@pytest.mark.parametrize("name", TEXTS)
def test_pieces_and_ends_have_the_tokens_of_the_whole_text(model, name):
    text, ours, theirs = TEXTS[name], Tokenizer(model), whole_tokenizer(model)
    expected = theirs.encode(text).ids
    assert ours.encode(text) == expected
    assert list(ours.starts(text)) == [start for start, _ in theirs.encode(text, add_special_tokens=False).offsets]
    for count in (5, 3000):
        assert list(ours.excerpt(text, count, "right").cut_to(count, "right")) == expected[:count]
        assert list(ours.excerpt(text, count, "left").cut_to(count, "left")) == expected[-count:]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["mixed", "one word"])
def test_choices_after_a_long_context_are_split_as_in_the_whole_text(smollm, side, name):
    context, choices, theirs = TEXTS[name] + " ", ("yes", " not he"), whole_tokenizer(smollm.engines.model)
    head = theirs.encode(context.rstrip()).ids
    for part, choice in zip(smollm.plan(ScoreRequest(context, choices), truncate=side).parts, choices, strict=True):
        tail = theirs.encode(context + choice).ids[len(head) :]
        room = smollm.engines.model.max_length + 1 - len(tail)
        assert list(part.tokens) == (head[-room:] if side == "left" else head[:room]) + tail
        assert (part.tasks[0].score_from, part.is_truncated) == (room, True)


class Counting:
    """A tokenizer's backend that notes the length of each text."""

    def __init__(self, backend):
        self.backend, self.lengths = backend, []

    def __getattr__(self, name):
        def call(text, **options):
            self.lengths.append(len(text if isinstance(text, str) else text[0]))
            return getattr(self.backend, name)(text, **options)

        return call


LARGEST = "the cat sat. " * 1_230_000
BRIEF = Sampling(max_tokens=1)


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize(
    ("bench", "make"),
    [
        ("minilm", lambda: EmbeddingRequest((LARGEST,))),
        ("smollm", lambda: CompletionRequest((LARGEST,), BRIEF)),
        ("smollm", lambda: ChatRequest(({"role": "user", "content": LARGEST},), BRIEF)),
        ("smollm", lambda: ScoreRequest(LARGEST, ("a", "b"))),
    ],
    ids=["embedding", "prompt", "chat", "choices"],
)
def test_little_of_the_largest_row_is_tokenised(request, bench, make, side):
    model = request.getfixturevalue(bench).engines.model
    tokenizer = Tokenizer(model)
    tokenizer._backend = backend = Counting(tokenizer._backend)
    planner = Planner(model, tokenizer, JobOptions(truncate=side))
    if side or model.kind == "embedding":
        assert planner.plan(make(), "row").parts[0].is_truncated
    else:
        with pytest.raises(RowError, match=r"has more than 8,19\d tokens"):
            planner.plan(make(), "row")
    assert max(backend.lengths) <= PIECE_CHARACTERS
    assert sum(backend.lengths) < len(LARGEST) / 100


def test_a_row_whose_parts_multiply_past_a_limit_fails_by_name(tiny, minilm, monkeypatch):
    (error,) = tiny.answer(CompletionRequest(("a" * 100,) * 4, Sampling(max_tokens=1, n=128, logprobs=20), echo=True))
    assert (error.code, "1,000,000 echoed logprobs" in error.message) == (ErrorCode.INVALID_VALUE, True)
    monkeypatch.setattr(limits, "MAX_CHUNKS", 3)
    monkeypatch.setattr(limits, "MAX_TOKENS", 100)
    assert len(minilm.plan(TextRequest("a b c"), chunk=1).parts) == 3
    assert "more than 3 chunks" in minilm.answer(TextRequest("a b c d"), chunk=1)[0].message
    for error in tiny.answer(TextRequest("a" * 101), ScoreRequest("a" * 50, ("b", "c"))):
        assert "more than 100 tokens" in error.message


def test_a_large_request_goes_into_its_engine_a_part_at_a_time(tiny, monkeypatch):
    text = TextRequest("The keeper counted 12 ships. " * 40)
    (at_once,) = tiny.answer(text)
    monkeypatch.setattr("ovbatch_worker.inference.executor._MAX_PENDING_TOKENS", 200)
    answers = {}
    active = tiny.launch(tiny.plan(text), answers, "text")
    assert len(active.pending) == 2 < len(active.plan.tasks)
    tiny.finish()
    assert answers["text"].likelihoods[0].tokens == at_once.prompt_tokens
    assert answers["text"].likelihoods[0].logprob == pytest.approx(at_once.likelihoods[0].logprob, abs=1e-2)
    assert not any(outcome.scores for outcome in active.outcomes.values())

"""Every field and flag, tried on every kind of row and model, against the same row without it.

H: honoured, so the answer differs. R: refused by name. W: named in a warning, with the same answer.
A dot: it cannot matter to this kind of row, and the answer is the same.
An answer includes its grade, and what it adds to the job's metrics.
"""

import dataclasses
import json
import warnings
from functools import cache
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.jobs.counts import row_counts
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.protocol import sampling
from ovbatch_core.protocol.openai import endpoints, pooling
from ovbatch_core.protocol.openai.responses import Reply
from ovbatch_core.protocol.sampling import OPTIONS
from ovbatch_core.readers.detect import read_rows
from ovbatch_core.readers.mapping.columns import INPUTS
from ovbatch_core.settings import read_settings
from ovbatch_worker.models.cache import remove_prepared
from tests.support.tiny_models import (
    byte_tokenizer,
    tiny_classifier,
    tiny_embedder,
    tiny_llama,
    write_json,
)
from tests.worker.engine_fixture import EngineFixture

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "'click", DeprecationWarning)  # typer imports names that Click will remove
    from ovbatch.options.job import DefaultFlags, EmbeddingFlags, GradingFlags, InputFlags, JobFlags, LabelFlags

TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }} {{ tool.function.description }}.{% endfor %}"
    "{% for each in messages %}{{ each.role }}: {{ each.content }}."
    "{% for call in each.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}reply{% if enable_thinking %} slowly{% endif %}:{% endif %}"
)
OTHER = {"other": "Other words", "pair": ["x", "y"], "place": 1}
EOS, A, B = 1, 66, 67  # the tokens that end a text, and that spell "a" and "b"


def rows(text):
    """Each kind of row with the model that answers it, in the order of the verdicts."""
    chat = [{"role": "user", "content": text}]
    return {
        "prompt": ("language", {"prompt": text}),
        "messages": ("language", {"messages": chat}),
        "continuation": ("language", {"context": text, "continuation": " a"}),
        "choices": ("language", {"context": text, "choices": [" a", " b"]}),
        "text to score": ("language", {"text": text}),
        "text to embed": ("embedding", {"text": text}),
        "/v1/completions": ("language", {"prompt": text}),
        "/v1/chat/completions": ("language", {"messages": chat}),
        "/v1/embeddings": ("embedding", {"input": text}),
        "/v1/embeddings of ids": ("embedding", {"input": list(text.encode())}),
    }


def search_rows(text):
    """The same for the rows that are reranked or classified."""
    listed = {"query": text[:9], "documents": [text, "a", "b"]}
    return {
        "document": ("cross-encoder", {"query": text[:9], "document": text}),
        "documents": ("cross-encoder", listed),
        "documents for a language model": ("yes or no", listed),
        "text to classify": ("classifier", {"text": text}),
        "/v1/rerank": ("cross-encoder", listed),
        "/v1/rerank by a language model": ("yes or no", listed),
        "/v1/score": ("cross-encoder", {"queries": text[:9], "documents": [text, "a"]}),
        "/v1/classify": ("classifier", {"input": text}),
    }


@dataclasses.dataclass
class Trial:
    verdicts: str  # prompt, messages; continuation, choices, text to score, text to embed; OpenAI's four
    value: object
    beside: dict = dataclasses.field(default_factory=dict)  # the job's defaults in both runs, which let it show
    text: str = "Some words to go on"
    flags: dict = dataclasses.field(default_factory=dict)  # in both runs


ONLY_A = {"temperature": 0, "logit_bias": {A: 100}}
A_OR_B = {"temperature": 0, "logit_bias": {A: 100, B: 100}}
GENERATING = "HH .... HHRR"
UNSUPPORTED = "RR .... RRRR"
OF_OTHER_TOOLS = "WW .... RRRR"

FIELDS = {
    "max_tokens": Trial(GENERATING, 2),
    "max_completion_tokens": Trial(GENERATING, 2),
    "temperature": Trial(GENERATING, 0),
    "top_p": Trial(GENERATING, 0.01),
    "top_k": Trial(GENERATING, 1),
    "min_p": Trial(GENERATING, 1),
    "seed": Trial(GENERATING, 2),
    "n": Trial(GENERATING, 2),
    "stop": Trial(GENERATING, ["aa"], ONLY_A),
    "stop_token_ids": Trial(GENERATING, [A], ONLY_A),
    "ignore_eos": Trial(GENERATING, True, {"logit_bias": {EOS: 100}}),
    "repetition_penalty": Trial(GENERATING, 0.01, {"temperature": 0}),
    "presence_penalty": Trial(GENERATING, 2, A_OR_B),
    "frequency_penalty": Trial(GENERATING, 2, A_OR_B),
    "logit_bias": Trial(GENERATING, {A: 100}),
    "response_format": Trial(GENERATING, {"type": "json_schema", "json_schema": {"schema": {"enum": [True]}}}),
    "logprobs": Trial(GENERATING, 1),
    "top_logprobs": Trial("WR .... RRRR", 2),  # without "logprobs"
    "echo": Trial("HW .... HRRR", True),
    "chat_template_kwargs": Trial("WH .... RHRR", {"enable_thinking": True}),
    "continue_final_message": Trial("WH .... RHRR", True),
    "add_generation_prompt": Trial(".H .... RHRR", False),
    "sampling_params": Trial("HH .... RRRR", {"max_tokens": 2}),
    "dimensions": Trial(".. ..WW RRHH", 4),
    "encoding_format": Trial(".. .... RRHH", "base64"),
    **dict.fromkeys(sampling.REFUSED, Trial(UNSUPPORTED, "some")),
    "reasoning_effort": Trial("RH .... RHRR", "low"),
    "tools": Trial("RH .... RHRR", [{"name": "f"}]),
    "tool_choice": Trial("RR .... RRRR", "required"),  # without "tools"
    **dict.fromkeys(endpoints.IGNORED, Trial(".. .... ....", "some")),
    **dict.fromkeys(("guided_json", "min_tokens", "bad_words", "max_new_tokens", "system"), Trial(OF_OTHER_TOOLS, 1)),
    "truncate_prompt_tokens": Trial("WW WWWW RRRR", 1),
}

FLAGS = {
    **{
        name: dataclasses.replace(FIELDS[name], verdicts="HH .... HH..")
        for name in FIELDS.keys() & {field.name for field in dataclasses.fields(DefaultFlags)}
    },
    "json_schema": Trial("HH .... HH..", {"enum": [True]}),
    "tools": Trial("RH RRRR RHRR", [{"name": "f"}]),
    "tool_choice": Trial("RR .... RR..", "required"),  # without --tools
    "thinking": Trial(".H .... .H..", "on"),
    "dimensions": Trial("RR RRRH RRHH", 4),
    "prefix": Trial("RR RRRH RRHR", "query: "),
    "prompt_name": Trial("RR RRRH RRHR", "query"),
    "chunk": Trial("RR RRRH RRRR", 8),
    "overlap": Trial("RR RRRR RRRR", 2),  # without --chunk
    "stable_chunks": Trial("RR RRRR RRRR", True),  # also
    "truncate": Trial("HH HH.H HHHH", "left", text=" ".join(map(str, range(60)))),
    "text_column": Trial("HH HHHH RRRR", "other"),
    "template": Trial("HH HHHR RRRR", "Say {other}"),
    "system": Trial("HH RRHR RRRR", "Be brief"),
    "kind": Trial("HR ...R RRRR", "score"),
    "query_column": Trial("RR RRRR RRRR", "other"),
    "document_column": Trial("RR RRRR RRRR", "other"),
    "instruction": Trial(".. .... ....", "Find words"),
    "id_column": Trial(".. .... ....", "other"),
    "choices_column": Trial("-- HH-- ----", "pair"),
    "gold_column": Trial("RR RHRR RRRR", "place"),
    "gold_as": Trial("RR RHRR RRRR", "index-from-1", flags={"gold_column": "place"}),
    "match": Trial("HH RRRR HHRR", "exact", flags={"gold_column": "place"}),
    "group_by": Trial("RR RRHR RRRR", "other"),
    "question": Trial("HR RRH- RRRR", "Is it?"),
    "questions": Trial("HR RRH- RRRR", [{"instructions": "Is it?"}]),
    "labels": Trial("RR RRRR RRRR", "a,b"),  # these three without --question
    "label": Trial("RR RRRR RRRR", ["a", "b"]),
    "calibrate": Trial("RR RRRR RRRR", True),
}
# For a text that gets a label. Nothing is generated, so the flags of generation cannot matter.
BESIDE_A_QUESTION = {
    **dict.fromkeys((field.name for field in dataclasses.fields(DefaultFlags)), "."),
    **dict.fromkeys(("labels", "text_column", "template", "system", "truncate", "gold_column", "group_by"), "H"),
    **dict.fromkeys(("dimensions", "prefix", "prompt_name", "chunk", "overlap", "stable_chunks", "kind"), "R"),
    **dict.fromkeys(("choices_column", "match", "questions", "query_column", "document_column", "tools"), "R"),
}
# For `search_rows`: a document, documents for each kind of reranker, a text; the same two rerankers, score, classify.
SEARCH_FIELDS = {
    "instruction": Trial("RRH. RHRR", "Find words"),
    "top_n": Trial(".... HHRR", 1),
    "return_documents": Trial(".... HHRR", False),
    "max_tokens_per_doc": Trial(".... HHHR", 3),
    "truncate_prompt_tokens": Trial("WWWW HHHH", 310, text="Some words " * 40),
    **dict.fromkeys(("use_activation", "activation"), Trial(".... HHHH", False)),
    **dict.fromkeys(("priority", "request_id", "cache_salt"), Trial(".... ....", 1)),
    "temperature": Trial(".... RRRR", 0),
}
SEARCH_FLAGS = {
    **dict.fromkeys((field.name for field in dataclasses.fields(DefaultFlags)), ".... ...."),
    **dict.fromkeys(("dimensions", "prompt_name", "chunk", "overlap", "stable_chunks", "match"), "RRRR RRRR"),
    "tools": "RRRR RRRR",
    "instruction": "RRH. RHR.",
    "prefix": "HHRH HRHH",
    "truncate": "HHHH HHHH",
    "query_column": "HHHR RRRR",
    "document_column": "HHHR RRRR",
    "gold_column": "RHHH RRRR",
    "gold_as": "RHHH RRRR",
    "group_by": "RRRH RRRR",  # without --gold-column
    "id_column": ".... ....",
}

# For /v1/responses. It also takes those of FIELDS that are not here, or refuses them.
RESPONSE_FIELDS = {
    "instructions": Trial("H", "Be brief"),
    "max_output_tokens": Trial("H", 2),
    "text": Trial("H", {"format": {"type": "json_schema", "name": "a", "schema": {"enum": [True]}}}),
    "reasoning": Trial("H", {"effort": "low"}),
    "include": Trial("H", ["message.output_text.logprobs"]),
    "top_logprobs": Trial("H", 2),
    "truncation": Trial("R", "auto"),
    "background": Trial("R", True),
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "context_management"), Trial("R", "some")),
    **dict.fromkeys(("access_programs", "background_options", "image"), Trial("R", "some")),
    **dict.fromkeys(("max_tool_calls", "storage_routing"), Trial(".", 1)),
}

# For JSONL, CSV and Parquet. Each file has two rows, an accent and a quote.
FILE_FLAGS = {
    "limit": Trial("HHH", 1),
    "format": Trial("HHH", "text"),
    "encoding": Trial("HH.", "cp1252"),
    "delimiter": Trial("--.", ";"),
    "columns": Trial("HH.", "prompt"),
    "no_quotes": Trial(".H.", True),
    "sheet": Trial("---", "Sheet1"),
    "query": Trial("---", "select 1"),
    "file_column": Trial("HHH", "file"),
}
# These choose the model or steer the job, whatever its rows are.
JOB_FLAGS = {
    "inputs": ["b.jsonl"],
    "model": "other",
    "precision": "int8",
    "priority": 1,
    "reuse": "batch_1",
    "flatten": True,
}
GROUPS = {
    "reading": InputFlags,
    "defaults": DefaultFlags,
    "embedding": EmbeddingFlags,
    "labelling": LabelFlags,
    "grading": GradingFlags,
}


def names_in(flags):
    return {field.name for field in dataclasses.fields(flags)}


def flag_of(name):
    """As errors name it. They say --question for --questions too."""
    if name in ("tools", "tool_choice"):
        return f'"{name}"'
    return "--question" if name == "questions" else f"--{name.replace('_', '-')}"


def submission_of(path, **flags):
    groups = {
        group: kind(**{name: flags.pop(name) for name in names_in(kind) & flags.keys()})
        for group, kind in GROUPS.items()
    }
    return JobFlags(**{"inputs": [str(path)], "model": "model"} | groups | flags).submission()


def tiny_language_reranker(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "yes", "no"])
    return tiny_llama(folder, tokenizer=tokenizer, max_position_embeddings=400)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Takes one row from its file to its answer. Gives that or the error, and the warnings."""
    folder = tmp_path_factory.mktemp("settings")
    models = {
        "language": tiny_llama(folder / "language", tokenizer=byte_tokenizer(chat_template=TEMPLATE)),
        "embedding": tiny_embedder(folder / "embedding"),
        "classifier": tiny_classifier(folder / "classifier", 2),
        "cross-encoder": tiny_classifier(folder / "cross-encoder", 1),
        "yes or no": tiny_language_reranker(folder / "yes-or-no"),
    }
    benches = {kind: EngineFixture(str(model), folder, cache_gb=0.01) for kind, model in models.items()}

    @cache
    def run_once(arguments):
        kind, model, row, flags, beside = json.loads(arguments)
        url = kind.split()[0] if kind.startswith("/") else None
        write_json(path := folder / "a.jsonl", ({"method": "POST", "url": url, "body": row} if url else row) | OTHER)
        for name in flags.keys() & {"json_schema", "questions", "tools"}:
            write_json(folder / name, flags[name])
            flags[name] = folder / name
        said = []
        try:
            submission = submission_of(path, **flags)
            (record,) = read_rows(path, submission.reading, warn=said.append)
        except UsageError as error:
            return error, said
        options = submission.new_job().options
        defaults = {"max_tokens": 8, "temperature": 1, "seed": 1} | beside | options.defaults
        options = options.model_copy(update={"defaults": defaults})
        validator = RowValidator("model", options)
        answer = validator.validate(record)
        if not isinstance(answer, RowError):
            (answer,) = benches[model].answer(answer, **dict(options))
        if isinstance(answer, RowError):
            return answer, said
        options = options.model_copy(update={"classifier": benches[model].engines.model.classifier})
        try:
            job = SimpleNamespace(shape=validator.final_shape("a.jsonl", ()), options=options)
        except UsageError as error:
            return error, said
        counts = row_counts(job, record.fields, answer)
        return (comparable(answer, url, row), counts.graded, counts.correct, counts.ndcg, list(counts.groups)), said

    yield lambda *arguments: run_once(json.dumps(arguments))
    for model in models.values():
        remove_prepared(str(model), read_settings().model_cache)


def comparable(result, url, body):
    """Scores are rounded, since one that comes from the cache can differ in its last bits."""
    scores = tuple(dataclasses.replace(each, logprob=round(each.logprob, 3)) for each in result.likelihoods)
    result = dataclasses.replace(result, relevances=tuple(round(each, 5) for each in result.relevances))
    is_encoded = url and (result.vectors or result.relevances)
    reply = endpoints.ENDPOINTS[url].render(Reply(body, result, "1", "m", 0)) if is_encoded else None
    return dataclasses.replace(result, likelihoods=scores), repr(reply)


def verdict(name, without, tried):
    """A dash: the row is refused, with advice on --template. A question mark stands for what must never be."""
    (before, _), (after, said) = without, tried
    if isinstance(after, Exception):
        return "R" if name in str(after) else "-" if "--template" in str(after) else "?"
    if after != before:
        return "H"
    return "W" if any(name in warning for warning in said) else "."


def test_every_field_and_flag_has_an_entry():
    fields = set().union(OPTIONS, *(each.known_fields for each in endpoints.ENDPOINTS.values())) - {
        *INPUTS,
        "input",
        "questions",
    }
    assert fields - FIELDS.keys() - SEARCH_FIELDS.keys() - RESPONSE_FIELDS.keys() == {
        "query",
        *pooling.QUERIES,
        *pooling.DOCUMENTS,
    }
    flags = set().union(*map(names_in, (JobFlags, *GROUPS.values()))) - GROUPS.keys()
    assert flags == {*FLAGS, *FILE_FLAGS, *JOB_FLAGS, "strict"}


@pytest.mark.parametrize("name", sorted(FIELDS))
def test_a_field(run, name):
    trial, verdicts = FIELDS[name], ""
    for kind, (model, row) in rows(trial.text).items():
        without, tried = (run(kind, model, row | field, {}, trial.beside) for field in ({}, {name: trial.value}))
        verdicts += verdict(f'"{name}"', without, tried)
    assert verdicts == trial.verdicts.replace(" ", "")


@pytest.mark.parametrize("name", sorted(FIELDS | RESPONSE_FIELDS))
def test_a_field_of_a_response(run, name):
    trial = (FIELDS | RESPONSE_FIELDS)[name]
    expected = trial.verdicts if name in RESPONSE_FIELDS else trial.verdicts[-3]  # that of OpenAI's chat
    row = {"input": trial.text}
    without, tried = (
        run("/v1/responses", "language", row | one, {}, trial.beside) for one in ({}, {name: trial.value})
    )
    assert verdict(f'"{name}"', without, tried) == (expected if name in endpoints.RESPONSES.known_fields else "R")


@pytest.mark.parametrize("name", sorted(FLAGS))
def test_a_flag(run, name):
    trial, verdicts = FLAGS[name], ""
    for kind, (model, row) in rows(trial.text).items():
        without, tried = (run(kind, model, row, trial.flags | flag, trial.beside) for flag in ({}, {name: trial.value}))
        verdicts += verdict(flag_of(name), without, tried)
    assert verdicts == trial.verdicts.replace(" ", "")


@pytest.mark.parametrize("name", sorted(BESIDE_A_QUESTION))
def test_a_flag_beside_a_question(run, name):
    trial, flags = FLAGS[name], {"question": "Is it?"} | FLAGS[name].flags
    without, tried = (
        run("label", "language", {"text": trial.text}, flags | flag, {}) for flag in ({}, {name: trial.value})
    )
    assert verdict(flag_of(name), without, tried) == BESIDE_A_QUESTION[name]


@pytest.mark.parametrize("name", sorted(SEARCH_FIELDS))
def test_a_field_of_a_row_to_rerank_or_classify(run, name):
    trial, verdicts = SEARCH_FIELDS[name], ""
    for kind, (model, row) in search_rows(trial.text).items():
        without, tried = (run(kind, model, row | field, {}, {}) for field in ({}, {name: trial.value}))
        verdicts += verdict(f'"{name}"', without, tried)
    assert verdicts == trial.verdicts.replace(" ", "")


@pytest.mark.parametrize("name", sorted(SEARCH_FLAGS))
def test_a_flag_on_a_row_to_rerank_or_classify(run, name):
    trial, verdicts = FLAGS[name], ""
    for kind, (model, row) in search_rows(trial.text * 3).items():
        without, tried = (run(kind, model, row, trial.flags | flag, {}) for flag in ({}, {name: trial.value}))
        verdicts += verdict(flag_of(name), without, tried)
    assert verdicts == SEARCH_FLAGS[name].replace(" ", "")


def test_calibrate_and_each_label_reach_the_job():
    options = submission_of("a.jsonl", question="Which?", label=["a,b", "c"], calibrate=True).new_job().options
    assert (options.calibrate, [label.text for label in options.questions[0].labels]) == (True, ["a,b", "c"])


def test_a_row_for_the_other_kind_of_model_is_refused(run):
    for kind, (model, row) in rows("Some words").items():
        if "text" not in row:
            error, _ = run(kind, "language" if model == "embedding" else "embedding", row, {}, {})
            assert error.code is ErrorCode.UNSUPPORTED_BY_MODEL


@pytest.mark.parametrize("name", FILE_FLAGS)
def test_a_flag_on_how_to_read_a_file(tmp_path, name):
    """A dash: read in this way, the file has no row, and is refused."""
    (tmp_path / "a.jsonl").write_bytes('{"text": "é"}\n{"text": "b"}'.encode())
    (tmp_path / "a.csv").write_bytes('text,id\né,1\n"b",2'.encode())
    pq.write_table(pa.table({"text": ["é", "b"]}), tmp_path / "a.parquet")

    def read(path, **flags):
        try:
            with submission_of(path, **flags).open() as source:
                return [record.fields for record in source.records() if not record.error]
        except UsageError:
            return []

    trial, verdicts = FILE_FLAGS[name], ""
    for path in (tmp_path / "a.jsonl", tmp_path / "a.csv", tmp_path / "a.parquet"):
        tried = read(path, **{name: trial.value})
        verdicts += "-" if not tried else "." if tried == read(path) else "H"
    assert verdicts == trial.verdicts


@pytest.mark.parametrize("name", JOB_FLAGS)
def test_a_flag_of_the_job_reaches_the_job(name):
    assert submission_of("a.jsonl", **{name: JOB_FLAGS[name]}).new_job() != submission_of("a.jsonl").new_job()


def test_strict_reaches_intake():
    assert submission_of("a.jsonl", strict=True).strict

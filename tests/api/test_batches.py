import io
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import Batch, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.api.serving import ALLOW_LEGACY_COMPLETIONS, Server, completions, line
from tests.support.command_line import parse_jsonl, wait_until
from tests.support.real_models import GPT2, MINILM

pytestmark = ALLOW_LEGACY_COMPLETIONS


def check_the_life_of_a_batch(server):
    sdk, rows = server.sdk, completions(3)
    rows[1]["body"]["prompt"] = "word " * 2000
    file = server.upload(rows)
    created = sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h", metadata={"team": "é"}
    )
    assert (created.status, created.input_file_id, created.output_file_id) == ("validating", file.id, None)
    sdk.files.delete(file.id)

    done = server.reach(created)
    assert (done.status, done.model, done.metadata, done.expires_at) == ("completed", "gpt2", {"team": "é"}, None)
    assert done.created_at <= done.in_progress_at <= done.finalizing_at <= done.completed_at
    assert done.request_counts.model_dump() == {"total": 3, "completed": 2, "failed": 1}
    outputs, (error,) = server.lines(done.output_file_id), server.lines(done.error_file_id)
    answers = [Completion.model_validate(output["response"]["body"]) for output in outputs]
    assert [output["custom_id"] for output in outputs] == ["row-0", "row-2"]
    assert answers[0].choices == sdk.completions.create(**rows[0]["body"]).choices
    assert done.usage.total_tokens == sum(answer.usage.total_tokens for answer in answers)
    assert (error["custom_id"], error["error"]["code"]) == ("row-1", "context_length_exceeded")

    long = server.reach(server.create(completions(500, max_tokens=500, ignore_eos=True)), "in_progress")
    assert sdk.batches.cancel(long.id).status in ("cancelling", "cancelled")
    cancelled = server.reach(long)
    assert cancelled.status == "cancelled"
    assert cancelled.cancelling_at <= cancelled.cancelled_at
    assert [batch.id for batch in sdk.batches.list(limit=1)][:2] == [long.id, done.id]
    assert sdk.batches.list(limit=1, after=long.id).data == [done]
    assert done.output_file_id in [file.id for file in sdk.files.list(limit=1)]
    assert sum(server.http.get("/overview").json()["rows_per_second"]) * 15 >= 3 - 1e-9


def test_the_sdk_runs_a_batch_on_the_embedded_default(server):
    check_the_life_of_a_batch(server)


def test_the_sdk_runs_a_batch_on_the_cluster(cluster_cli):
    with Server(cluster_cli, "--model=gpt2") as server:
        early = server.reach(server.create(completions(2), metadata={"nul": "\0"}), "in_progress")
        assert "no worker serves gpt2" in early.waiting_reason
        assert 'ovbatch_waiting_rows{model="gpt2",precision="exact"} 2.0' in server.http.get("/metrics").text
        with pytest.raises(openai.InternalServerError, match="no worker serves gpt2") as refusal:
            server.sdk.completions.create(model="gpt2", prompt="Hello")
        assert refusal.value.response.headers["x-should-retry"] == "false"
        for path in ("/v1/files/%00", "/v1/batches/%00", "/v1/batches?after=%00", "/v1/files?after=%00"):
            assert server.http.get(path).status_code == 404

        cluster_cli.start("worker", f"--model=gpt2={GPT2}", "--cache-gb=0.25")
        assert server.reach(early).status == "completed"
        check_the_life_of_a_batch(server)


def test_a_file_written_for_openai_runs_unedited_under_an_alias(server):
    messages = [{"role": "user", "content": "Hi"}]
    rows = [
        line("a", "/v1/chat/completions", model="gpt-4o-mini", messages=messages, max_tokens=2),
        line("b", "/v1/chat/completions", model="gpt-4o", messages=messages, max_tokens=2),
        line("c", "/v1/chat/completions", model="gpt-4o", messages=messages, logit_bias={"5": 1}),
    ]
    done = server.run(rows, endpoint="/v1/chat/completions")
    replies = [ChatCompletion.model_validate(row["response"]["body"]) for row in server.lines(done.output_file_id)]
    assert [reply.model for reply in replies] == ["smol", "smol"]
    assert 'line 3: "logit_bias" has token ids' in server.lines(done.error_file_id)[0]["error"]["message"]


def test_a_batch_written_for_azure_runs_unedited(server):
    done = server.run([line("a", "/embeddings", model=MINILM, input="one")], endpoint="/embeddings")
    assert (done.endpoint, done.request_counts.completed) == ("/v1/embeddings", 1)
    assert CreateEmbeddingResponse.model_validate(server.lines(done.output_file_id)[0]["response"]["body"]).data


def test_an_alias_refuses_token_ids_among_nested_options(server):
    row = {"model": "gpt-4o", "prompt": "Hi", "max_tokens": 1}
    (failed,) = server.lines(server.run([row, row | {"sampling_params": {"logit_bias": {"5": 1}}}]).error_file_id)
    assert "has token ids" in json.dumps(failed)


def test_a_bad_value_fails_only_its_row_as_with_openai(server):
    done = server.run([line("a", model="gpt2", prompt="Hi", temperature=5), *completions(1)])
    assert (done.status, done.request_counts.completed) == ("completed", 1)
    assert "temperature" in server.lines(done.error_file_id)[0]["error"]["message"]


def test_a_batch_of_embeddings_holds_openais_replies(server):
    done = server.run([line("a", "/v1/embeddings", model=MINILM, input=["one", "two"])], endpoint="/v1/embeddings")
    (output,) = server.lines(done.output_file_id)
    assert len(CreateEmbeddingResponse.model_validate(output["response"]["body"]).data) == 2
    assert done.error_file_id is None


def test_validation_names_each_bad_line_and_runs_nothing(guarded):
    good = completions(2, "stalled")
    failed = guarded.run([good[0], "", "{oops", good[0], good[1]])
    assert (failed.status, failed.output_file_id, failed.in_progress_at) == ("failed", None, None)
    assert failed.failed_at >= failed.created_at
    assert [(error.line, error.code) for error in failed.errors.data] == [
        (3, "invalid_json"),
        (4, "duplicate_custom_id"),
    ]


@pytest.mark.parametrize("model", ["/etc", "../checkpoint", "someone/some-model"])
def test_a_batch_can_name_only_a_served_model(guarded, model):
    (error,) = guarded.run(completions(2, model), strict=False).errors.data
    assert (error.code, error.line) == ("model_not_found", 1)
    assert "the served models are stalled" in error.message
    with pytest.raises(openai.NotFoundError):
        guarded.create(completions(1, "stalled"), model=model)
    # The first row is refused before ingest looks at its model, which leaves the choice to the second.
    sly = guarded.run([{**line("a", model="stalled"), "x": "\ud800"}, *completions(1, model)], strict=False)
    assert sly.model is None


def test_plain_rows_go_in_as_parquet_and_come_out_in_any_format(server):
    pq.write_table(
        pa.table({"text": ["one", None, "three"], "page": pa.array([1, 2, 3], pa.int16())}), sent := io.BytesIO()
    )
    file = server.sdk.files.create(file=("corpus.parquet", sent.getvalue()), purpose="batch")
    order = {"input_file_id": file.id, "model": MINILM, "strict": False, "priority": 7, "defaults": {"dimensions": 8}}
    done = server.reach(Batch.model_validate(server.http.post("/v1/batches", json=order).json()))
    assert (done.priority, done.progress, done.endpoint) == (7, 1, "/v1/embeddings")

    def results(kind):
        return server.http.get(f"/v1/batches/{done.id}/results", params={"format": kind})

    table = pq.read_table(io.BytesIO(results("parquet").content))
    assert [vector and len(vector) for vector in table["embedding"].to_pylist()] == [8, None, 8]
    assert table["page"].type == pa.int16()
    assert table["error_code"].to_pylist() == [None, "empty_input", None]
    assert [row["page"] for row in parse_jsonl(results("jsonl").text)] == [1, 2, 3]
    assert len(results("csv").text.splitlines()) == 4


def test_a_running_batch_gives_its_time_left_and_partial_results(server):
    # A row that asks for 6,000 tokens fills a shard, and its stop ends it at once.
    quick = [{"prompt": f"{n}, 1, 2, 3", "max_tokens": 1000, "n": 6, "stop": [",", " "]} for n in range(2)]
    slow = [{"prompt": f"slow {n}", "max_tokens": 900, "ignore_eos": True} for n in range(50)]
    batch = server.create(quick + slow, model="gpt2")
    assert wait_until(lambda: server.sdk.batches.retrieve(batch.id).seconds_left, "an estimate") > 0
    assert "partial=true" in server.http.get(f"/v1/batches/{batch.id}/results").json()["error"]["message"]
    partial = parse_jsonl(server.http.get(f"/v1/batches/{batch.id}/results?partial=true").text)
    assert partial[0]["row"] == 0
    assert server.sdk.completions.create(model="gpt2", prompt="Hi", max_tokens=1).usage.completion_tokens == 1
    assert server.sdk.batches.retrieve(batch.id).status == "in_progress", "the direct request went first"
    assert server.http.delete(f"/v1/batches/{batch.id}").json()["deleted"]
    assert server.http.get(f"/v1/batches/{batch.id}").status_code == 404


def test_a_retry_mends_the_failed_rows_and_renews_the_files(server):
    first = server.run([*completions(1), line("long", model="gpt2", prompt="Hi", max_tokens=5000)])
    assert len(server.lines(first.output_file_id)) == len(server.lines(first.error_file_id)) == 1
    size = server.sdk.files.retrieve(first.output_file_id).bytes
    server.http.post(f"/v1/batches/{first.id}/retry", json={"overrides": {"max_tokens": 1}}).raise_for_status()
    second = server.reach(first)
    assert (len(server.lines(second.output_file_id)), second.error_file_id) == (2, None)
    assert server.sdk.files.retrieve(second.output_file_id).bytes > size
    assert server.http.get(f"/v1/files/{first.error_file_id}").status_code == 404


def test_an_idempotency_key_makes_one_batch_of_any_number_of_calls(guarded):
    order = {"input_file_id": guarded.upload(completions(1, "stalled")).id, "endpoint": "/v1/completions"}

    def create(window):
        return guarded.sdk.batches.create(**order, completion_window=window, extra_headers={"Idempotency-Key": "k"}).id

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(create, ["24h"] * 8))) == 1
    with pytest.raises(openai.BadRequestError, match="use a new key"):
        create("48h")


def test_with_expiry_on_the_unfinished_rows_go_to_the_error_file(guarded):
    expired = guarded.run(completions(2, "stalled"), completion_window="2s")
    assert (expired.status, expired.cancelled_at, expired.output_file_id) == ("expired", None, None)
    assert expired.created_at + 2 <= expired.expires_at <= expired.expired_at
    errors = guarded.lines(expired.error_file_id)
    assert [(row["custom_id"], row["error"]["code"]) for row in errors] == [
        (f"row-{n}", "batch_expired") for n in (0, 1)
    ]
    retried = guarded.http.post(f"/v1/batches/{expired.id}/retry").json()
    assert (retried["status"], retried["expires_at"]) == ("in_progress", None)


def test_a_job_is_the_same_batch_on_the_command_line_and_over_rest(server):
    job = server.cli("submit", server.cli.write(completions(2))).stdout.strip()
    done = server.reach(server.sdk.batches.retrieve(job))
    assert server.sdk.files.content(done.output_file_id).text == server.cli("results", job).stdout
    other = server.run(completions(1), metadata={"from": "rest"})
    assert server.cli.status(other.id) == json.loads(server.http.get(f"/v1/batches/{other.id}").text)

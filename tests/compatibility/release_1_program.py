"""A user's program for version 1.0.0, which reports what it finds. release-1.json is its report on that version.

It imports only what both versions have. To write the report again, in a clone with the history:

python -m tests.compatibility.release_1_program
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
from lm_eval.api.instance import Instance

import ovbatch
from ovbatch.harness.lm import OvbatchLM
from ovbatch_core.errors import ErrorCode
from ovbatch_core.settings import Settings
from tests.support.command_line import CommandLine, parse_jsonl, wait_until

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "'click", DeprecationWarning)  # Typer imports names that Click has deprecated
    import typer

    from ovbatch.main import app

REPORT = Path(__file__).with_name("release-1.json")
ANYTHING = "<anything>"

_VARYING = ("id", "request_id", "created", "system_fingerprint", "message", "error_message")
_PRIVATE_ROUTES = ("/v1/jobs", "/overview")
_GREEDY = {"max_tokens": 3, "temperature": 0}
_ROWS = [
    {"custom_id": "completion", "prompt": "the", **_GREEDY},
    {"custom_id": "chat", "messages": [{"role": "user", "content": "the"}], **_GREEDY},
    {"custom_id": "pair", "context": "the", "continuation": " end"},
    {"custom_id": "choices", "context": "the", "choices": [" end", " start"]},
    {"custom_id": "text", "text": "the end"},
    {"custom_id": "too long", "prompt": "x" * 500},
]
_BODIES = {
    "/v1/completions": {"model": "tiny", "prompt": "the", "echo": True, "logprobs": 1, **_GREEDY},
    "/v1/chat/completions": {"model": "gpt-4o", "messages": _ROWS[1]["messages"], **_GREEDY},
    "/v1/embeddings": {"model": "embedder", "input": "the end"},
}


def write_models(folder):
    from tests.support.tiny_models import byte_tokenizer, tiny_embedder, tiny_llama

    tiny_llama(folder / "tiny", tokenizer=byte_tokenizer(chat_template="{{ messages[-1].content }}:"))
    tiny_embedder(folder / "embedder")


def report(cli):
    """The models must be in the command's folder."""
    cli.environment["OVBATCH_MODEL_CACHE"] = str(cli.folder / "cache")
    found = {"declared": _declarations(), "commands": _use_commands(cli)}
    server = cli.start("serve", "--port", 0, "-m", "tiny", "-m", "embedder", "--alias", "gpt-4*=tiny", "--threads", 1)
    url = wait_until(lambda: re.search(r"(http://[\d.:]+)\s", server.log.read_text()), "the server")[1]
    with httpx.Client(base_url=url, timeout=180) as http, patch.dict(os.environ, cli.environment, OVBATCH_URL=url):
        found |= {"routes": _use_routes(http), "served commands": _use_served_commands(cli)}
        found |= {"python": _use_python(cli.folder, url)}
    found["workers"] = _types(json.loads(cli("workers", "--json").stdout))
    server.terminate()
    return json.loads(json.dumps(found | {"exit status of the server": server.wait()}))


def _declarations():
    calls = [OvbatchLM.__init__, ovbatch.Client.__init__]
    calls += [method for name, method in vars(ovbatch.Client).items() if not name.startswith("_")]
    return {
        "commands": dict(_commands(typer.main.get_command(app), "ovbatch")),
        "settings": {name: None if it.default_factory else it.default for name, it in Settings.model_fields.items()},
        "error codes": {code.value: True for code in ErrorCode},
        "calls": {call.__qualname__: _signature(call) for call in filter(inspect.isfunction, calls)},
    }


def _commands(command, name):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments]
    flags = {flag: _option(option) for option in options for flag in option.opts + option.secondary_opts}
    yield (
        name,
        flags | {"required": [each.opts[0] if each in options else "" for each in command.params if each.required]},
    )
    for child_name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{name} {child_name}")


def _option(option):
    found = {"is_flag": option.is_flag, "default": option.default}
    found |= {"multiple": True} if option.multiple else {}
    return found | dict.fromkeys(getattr(option.type, "choices", ()), True)


def _signature(call):
    """What a caller may pass by position. `_use_python` passes each of the other arguments."""
    return {
        each.name: {"place": place, "default": "none" if each.default is each.empty else repr(each.default)}
        for place, each in enumerate(inspect.signature(call).parameters.values())
        if each.kind is each.POSITIONAL_OR_KEYWORD
    }


def _use_commands(cli):
    """With no server. The call fails if a command's exit status is not the one given here."""
    found = {"run": _answers(cli.run(_ROWS, "tiny", "--threads", 1, "--cache-gb", 0.01, "--device", "CPU", status=3))}
    found["list"] = _types(cli.jobs())
    found["status"] = _types(cli.status(job := cli.jobs()[0]["id"]))
    cli("results", job, "--to-table", "answers", "--to-url", "sqlite:///app.db", status=3)
    cli("results", job, "-o", "out.parquet", status=3)
    found["parquet"] = _columns(pq.read_table(cli.folder / "out.parquet"))
    cli("models", "add", "embedder", "--precision", "exact")
    found["models list"] = _types(json.loads(cli("models", "list", "--json").stdout))
    cli("models", "remove", "embedder")
    cli("check", "rows.jsonl")
    cli("run", "missing.jsonl", "-m", "tiny", status=2)
    waiting = cli("submit", "rows.jsonl", "-m", "absent", "--priority", 5).stdout.strip()
    cli("cancel", waiting)
    found["cancelled"] = cli.status(waiting)["status"]
    cli("delete", waiting)
    cli("gc", "--older-than", 30, "--unknown-jobs")
    cli("db", "upgrade")
    return found


def _use_served_commands(cli):
    def run(*arguments):
        return _answers(parse_jsonl(cli("run", *arguments).stdout))

    (cli.folder / "rows.txt").write_text('a;"Zoë\nb;the end of it\nc;unread\n', encoding="latin-1")
    reading = ("rows.txt", "--input-format", "csv", "--encoding", "latin-1", "--delimiter", ";", "--no-quotes")
    reading += ("--columns", "key,body", "--id-column", "key", "--limit", 2, "--strict")
    sampling = ("--max-tokens", 3, "--temperature", 0, "--stop", "zz", "--ignore-eos", "--frequency-penalty", 0.5)
    embedding = ("--prompt-name", "query", "--dimensions", 4, "--chunk", 12, "--overlap", 2)
    return {
        "template": run(*reading, "-m", "tiny", "--template", "{body}!", "--system", "Hi", *sampling),
        "scores": run(*reading, "-m", "tiny", "--text-column", "body", "--kind", "score", "--truncate", "left"),
        "chunks": run(*reading, "-m", "embedder", "--text-column", "body", *embedding),
    }


def _use_routes(http):
    found = {}

    def call(method, route, keep=_types, *, id=None, **options):
        reply = http.request(method, route.format(id=id), **options)
        found[f"{method} {route}"] = {"status": reply.status_code, "body": keep(reply.json()) if keep else None}
        return reply.json() if keep else reply.text

    for route, body in _BODIES.items():
        call("POST", route, _answers, json=body)
    call("POST", "/v3/embeddings/", _answers, json=_BODIES["/v1/embeddings"])
    call("POST", "/completions", _answers, json={"model": "absent", "prompt": "the"})
    body = _BODIES["/v1/completions"]
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body})
    file = call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": ("rows.jsonl", line)})["id"]
    order = {"input_file_id": file, "endpoint": "/v1/completions", "completion_window": "24h"}
    batch = call("POST", "/v1/batches", json=order)["id"]
    output = wait_until(lambda: call("GET", "/v1/batches/{id}", id=batch)["output_file_id"], "the batch")
    call("GET", "/v1/files/{id}/content", _answers, id=output)
    call("GET", "/v1/batches/{id}/results?format=jsonl&partial=true", _answers, id=batch)
    call("GET", "/v1/files/{id}", id=file)
    call("GET", "/v1/models/{id}", id="tiny")
    for route in ("/v1/models", "/v1/files?limit=1", "/v1/batches?limit=1", "/healthz", "/readyz"):
        call("GET", route)
    for route in ("/", "/docs"):
        call("GET", route, None)
    found["metrics"] = dict(re.findall(r"# TYPE (ovbatch\S+) (\S+)", call("GET", "/metrics", None)))
    call("POST", "/v1/batches/{id}/cancel", id=batch)
    call("POST", "/v1/batches/{id}/retry", id=batch, json={"overrides": {"max_tokens": 2}})
    call("DELETE", "/v1/batches/{id}", id=batch)
    call("DELETE", "/v1/files/{id}", id=file)
    found["declared"] = {
        f"{method.upper()} {re.sub('{.*?}', '{}', path)}": {each["name"]: each["in"] for each in parameters}
        for path, operations in http.get("/openapi.json").json()["paths"].items()
        for method, operation in operations.items()
        for parameters in [[each for each in operation.get("parameters", []) if each["in"] != "path"]]
        if not path.startswith(_PRIVATE_ROUTES)
    }
    return found


def _use_python(folder, url):
    with ovbatch.Client(url, api_key=None, device="cpu") as client:
        job = client.wait(client.submit([_ROWS[0], {"prompt": "a", "max_tokens": -1}], model="tiny", priority=1))
        found = {"batch": _types(job.model_dump(mode="json")), "results": _answers(client.results(job).to_pylist())}
        assert isinstance(job, ovbatch.Batch)
        client.wait(client.retry(job.id, **_GREEDY), timeout=180)
        found["retried"] = _answers(client.results(job, partial=True).to_pylist())
        options = {"model": "embedder", "precision": "exact", "strict": True, "prefix": "a ", "dimensions": 4}
        job = client.wait(client.submit(pa.table({"text": ["the"]}), **options))
        found |= {"vectors": _answers(client.results(job).to_pylist()), "columns": _columns(client.results(job))}
        client.delete(job)
        try:
            client.status(job)
        except ovbatch.OvbatchError:
            found["a deleted job raises"] = True
    with patch.dict(os.environ, OVBATCH_URL=""), OvbatchLM(str(folder / "tiny"), threads=1) as model:
        found["loglikelihood"] = model.loglikelihood([Instance("loglikelihood", {}, ("the", " end"), 0)])
    return found


def _answers(value):
    """Every value, but for those that differ from run to run and the wording of messages."""
    if isinstance(value, dict):
        return {name: ANYTHING if name in _VARYING else _answers(each) for name, each in value.items()}
    return [_answers(each) for each in value] if isinstance(value, list) else value


def _types(value):
    """Of a list, only the first item. A null may stand for what is not known yet, so it allows any type."""
    if isinstance(value, dict):
        return {name: _types(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_types(each) for each in value[:1]]
    return ANYTHING if value is None else "number" if type(value) in (int, float) else type(value).__name__


def _columns(table):
    return {field.name: str(field.type) for field in table.schema}


def main():
    if folder := sys.argv[1:]:
        assert Path(ovbatch.__file__).is_relative_to(*folder), "this is not version 1.0.0"
        with CommandLine(Path(*folder)) as cli:
            REPORT.write_text(json.dumps(report(cli), indent=1) + "\n")
        return
    from tests.support.release_1 import check_out

    with tempfile.TemporaryDirectory() as name:
        write_models(Path(name))
        release_1 = os.environ | {"PYTHONPATH": check_out(Path(name, "release-1"))}
        subprocess.run([sys.executable, "-m", __spec__.name, name], env=release_1, check=True)


if __name__ == "__main__":
    main()

"""Models by their Hugging Face id, from a stand-in for the hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import describe, prepare
from ovbatch_worker.models.convert import optimum
from ovbatch_worker.models.overview import Overview
from ovbatch_worker.models.sources import hub as hub_module
from tests.support.gguf_files import write_gguf
from tests.support.tiny_models import TINY_LLAMA, tiny_llama, write_json

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.versions`, a folder for each commit, as owner/llama and as owner/gated."""

    def do_GET(self):
        self.server.paths.append(self.path)
        match urlsplit(self.path).path.strip("/").split("/"):
            case ["api", "models", "owner", "llama" | "gated" as name]:
                self.list_files(name, "main")
            case ["api", "models", "owner", name, "revision", revision]:
                self.list_files(name, revision)
            case ["api", "models", "owner", _, "tree", commit]:
                files = files_in(self.server.versions[commit]).items()
                tree = [{"type": "file", "path": n, "size": p.stat().st_size, "oid": "c" * 40} for n, p in files]
                self.reply(200, json.dumps(tree).encode(), {})
            case ["owner", "llama", "resolve", revision, *file]:
                commit = COMMITS.get(revision, revision)
                body = self.server.versions[commit].joinpath(*file).read_bytes()
                self.reply(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()})
            case ["owner", "gated", *_]:
                self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
            case _:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET  # noqa: N815

    def list_files(self, name, revision):
        if revision not in COMMITS:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        paths = files_in(self.server.versions[COMMITS[revision]])
        files = [{"rfilename": file, "size": path.stat().st_size} for file, path in paths.items()]
        listing = {"id": f"owner/{name}", "sha": self.server.listed_commit or COMMITS[revision], "siblings": files}
        return self.reply(200, json.dumps(listing).encode(), {})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    (checkpoint / "pytorch_model.bin").write_text("the same weights in another format")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, server.listed_commit = [], None
        server.versions = {COMMITS["main"]: checkpoint, COMMITS["v1"]: tiny_llama(tmp_path / "v1", seed=1)}
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_fetched_and_they_make_the_same_model(hub, checkpoint, cache):
    assert prepare("owner/llama", cache) == prepare(str(checkpoint), cache)
    assert not any("pytorch_model" in path for path in hub.paths)


def test_the_folders_that_modules_json_names_are_fetched(hub, checkpoint, cache):
    write_json(checkpoint / "modules.json", [{"path": "pool", "type": "sentence_transformers.models.Pooling"}])
    write_json(checkpoint / "pool" / "config.json", {"pooling_mode": "cls"})
    assert prepare("owner/llama", cache) == prepare(str(checkpoint), cache)


def test_a_mirror_whose_listing_names_a_commit_that_it_lacks_gives_the_model(hub, checkpoint, cache):
    hub.listed_commit = "d" * 40
    assert prepare("owner/llama", cache) == prepare(str(checkpoint), cache)


def test_a_revision_names_its_own_files(hub, cache, tmp_path):
    assert prepare("owner/llama@v1", cache) == prepare(str(tmp_path / "v1"), cache)


def test_a_prepared_model_needs_neither_the_hub_nor_the_download(hub, cache, tmp_path):
    model = prepare("owner/llama", cache)
    hub.paths.clear()
    shutil.rmtree(tmp_path / "downloads")
    assert prepare("owner/llama", cache) == model
    assert hub.paths == []


def test_a_downloaded_model_is_prepared_offline(hub, cache, tmp_path, monkeypatch):
    fingerprint = prepare("owner/llama", cache).fingerprint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare("owner/llama", tmp_path / "other").fingerprint == fingerprint
    with pytest.raises(ModelError, match="not on this machine and HF_HUB_OFFLINE is set"):
        prepare("owner/llama@v1", cache)


def test_an_unreachable_hub_is_told_in_plain_words(hub, cache):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match="cannot be reached; go online"):
        prepare("owner/llama", cache)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/lama", "no such model for you; check the spelling"),
        ("owner/gated", "is gated; accept its terms"),
        ("owner/llama@v2", "has no revision v2"),
    ],
)
def test_a_refusal_by_the_hub_is_told_in_plain_words(hub, cache, name, message):
    with pytest.raises(ModelError, match=message):
        prepare(name, cache)


@pytest.fixture
def quantised(hub, checkpoint, tmp_path):
    """Makes owner/llama@v1 a repository of GGUF files."""
    folder = hub.versions[COMMITS["v1"]] = tmp_path / "quantised"
    (folder / "small").mkdir(parents=True)
    write_gguf(checkpoint, folder / "small" / "f16.gguf", "F16")
    write_gguf(checkpoint, folder / "novel.gguf", metadata={"general.architecture": "novel"})
    return folder


def downloaded(tmp_path):
    return {path.name for path in tmp_path.glob("downloads/*/snapshots/**/*") if path.is_file()}


def test_one_gguf_file_of_a_repository_is_fetched(quantised, cache, tmp_path, monkeypatch):
    model = prepare("owner/llama@v1:small/f16.gguf", cache)
    assert model == prepare(str(quantised / "small" / "f16.gguf"), cache)
    assert downloaded(tmp_path) == {"f16.gguf"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare("owner/llama@v1:small/f16.gguf", tmp_path / "other").fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/llama@v1", "holds only GGUF files; name one as owner/llama@v1:FILE: novel.gguf, small/f16.gguf"),
        ("owner/llama@v1:Q4_0", "has no GGUF file Q4_0; name one as"),
        ("owner/llama:f16.gguf", "has no GGUF files"),
        ("owner/llama@v1:novel.gguf", "has the architecture novel"),
    ],
)
def test_a_gguf_file_that_will_not_do_is_not_downloaded(quantised, cache, tmp_path, name, message):
    with pytest.raises(ModelError, match=message):
        prepare(name, cache)
    assert downloaded(tmp_path) == set()


def test_a_gguf_file_is_described_from_its_header(quantised, cache, monkeypatch):
    monkeypatch.setattr(hub_module, "_GGUF_HEADER_BYTES", 10_000)
    assert (quantised / "small" / "f16.gguf").stat().st_size > 40_000
    overview = describe("owner/llama@v1:small/f16.gguf", cache, precision="exact")
    assert (overview.kind, overview.route) == ("language", "unpacked from GGUF")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "use a causal language model"),
        ({"model_type": "novel"}, "transformers does not know"),
        ({"model_type": "olmo2"}, r"the architecture olmo2.*ovbatch\[convert\]"),
        ({"model_type": "gemma2"}, "cannot cap attention scores"),
        ({"model_type": "mamba"}, "has no attention"),
        (
            {"model_type": "granitemoehybrid", "mamba_n_heads": 2, "layer_types": ["mamba", "attention"]},
            "has Mamba layers",
        ),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights(hub, checkpoint, cache, monkeypatch, changes, message):
    monkeypatch.setattr(optimum, "find_spec", lambda name: None)
    write_json(checkpoint / "config.json", TINY_LLAMA | changes)
    with pytest.raises(ModelError, match=message):
        prepare("owner/llama", cache)
    assert not any(path.endswith(".safetensors") for path in hub.paths)


def test_a_model_is_announced_before_its_weights_as_it_turns_out(hub, cache, tmp_path):
    announced = []
    model = prepare("owner/llama", cache, announce=lambda overview: announced.append((overview, downloaded(tmp_path))))
    ((overview, files),) = announced
    assert not any(name.endswith(".safetensors") for name in files)
    assert overview.route == "built directly from safetensors"
    estimates = {name: pytest.approx(getattr(overview, name), rel=0.1) for name in ("parameter_count", "weight_bytes")}
    assert vars(Overview.of(model)) == vars(overview) | estimates

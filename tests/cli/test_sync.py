"""`ovbatch sync`, and results that land in a table while their job runs."""

import itertools
import json
import random

import numpy as np
import pytest

import ovbatch
from ovbatch_core.writers.sql.dialects import open_target
from ovbatch_core.writers.sql.dialects.base import Target
from tests.core.writers.test_sql import numbers, query
from tests.support.command_line import wait_until
from tests.support.prose import paragraph, sentence
from tests.support.real_models import MINILM
from tests.support.tiny_models import tiny_embedder

ROWS = [{"id": name, "text": f"about {name}", "stars": 1} for name in "abcde"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return str(tiny_embedder(tmp_path_factory.mktemp("models") / "embedder"))


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("OVBATCH_HOME", str(tmp_path / "home"))
    with ovbatch.Client() as client:
        yield client


@pytest.fixture
def sync(client, url, embedder):
    """Gives the counts that are not zero."""

    def sync(rows, **options):
        counts = client.sync(rows, **{"model": embedder, "to_table": "docs", "to_url": url} | options)
        return {name: count for name, count in vars(counts).items() if count}

    return sync


def assert_same(url, *tables, columns="custom_id, stars, error_code"):
    first, second = (query(url, f"SELECT {columns}, embedding FROM {table} ORDER BY {columns}") for table in tables)
    assert [row[:-1] for row in first] == [row[:-1] for row in second]
    np.testing.assert_allclose(*([numbers(row[-1]) for row in rows] for rows in (first, second)), atol=1e-5)


def test_only_what_is_new_or_changed_is_computed(sync, client, url, embedder):
    assert sync(ROWS) == {"new": 5, "computed": 5}
    assert sync(ROWS[::-1]) == {"unchanged": 5}
    a, b, c, d, _ = ROWS
    edited = [
        a,
        b | {"text": "other"},
        c | {"stars": None},
        d | {"id": "renamed"},
        {"id": "f", "text": "f", "stars": 2},
    ]
    counts = {"unchanged": 1, "changed": 1, "updated": 1, "new": 2, "missing": 2, "deleted": 2, "computed": 2}
    before = query(url, "SELECT * FROM docs")
    assert sync(edited, delete_missing=True, dry_run=True) == counts
    assert query(url, "SELECT * FROM docs") == before
    assert sync(edited, delete_missing=True) == counts
    client.wait(client.submit(edited, model=embedder, to_table="loaded", to_url=url))
    assert_same(url, "docs", "loaded")


def test_another_model_or_prefix_computes_all(sync, tmp_path):
    sync(ROWS)
    assert sync(ROWS, prefix="query: ") == {"changed": 5, "computed": 5}
    other = str(tiny_embedder(tmp_path / "other", seed=1))
    with pytest.raises(ovbatch.OvbatchError, match="--mix-models"):
        sync(ROWS[:3], model=other)
    assert sync(ROWS, model=other)["changed"] == 5


def test_deleting_is_refused_where_the_source_may_be_broken(sync, url, tmp_path):
    sync(ROWS)
    for rows in ([], ROWS[:2]):
        with pytest.raises(ovbatch.OvbatchError, match="--allow-mass-delete"):
            sync(rows, delete_missing=True)
    (cut := tmp_path / "cut.jsonl").write_text("\n".join(map(json.dumps, ROWS))[:-20])
    assert sync(cut, delete_missing=True) == {"unchanged": 4, "failed": 1, "missing": 1}
    assert sync(ROWS[:4]) == {"unchanged": 4, "missing": 1}
    assert query(url, "SELECT count(*) FROM docs") == [(5,)]
    assert sync([], delete_missing=True, allow_mass_delete=True) == {"missing": 5, "deleted": 5}
    assert query(url, "SELECT count(*) FROM docs") == [(0,)]


def test_a_failed_row_keeps_its_answer_and_the_users_columns_stay(sync, url):
    sync(ROWS)
    query(url, "ALTER TABLE docs ADD mine integer DEFAULT 7")
    select = "SELECT embedding, mine, error_code FROM docs WHERE custom_id = 'a'"
    ((vector, *_),) = query(url, select)
    assert sync([ROWS[0] | {"text": ""}, *ROWS[1:]]) == {"failed": 1, "unchanged": 4}
    assert query(url, select) == [(vector, 7, "empty_input")]
    assert sync(ROWS) == {"updated": 1, "unchanged": 4}
    assert query(url, select) == [(vector, 7, None)]


@pytest.mark.parametrize(
    ("field", "options", "column"),
    [("prompt", {"max_tokens": 4}, "completion"), ("text", {"question": "Ok?", "labels": "y,n"}, "label")],
)
def test_other_kinds_of_row_are_synced(sync, client, url, tiny_model, field, options, column):
    options, rows = options | {"model": tiny_model}, [{"id": name, field: name} for name in "abc"]
    sync(rows, **options)
    rows = [rows[0], rows[1] | {field: "z"}, rows[2] | {"note": "x"}]
    assert sync(rows, **options) == {"unchanged": 1, "changed": 1, "updated": 1, "computed": 1}
    expected = client.results(client.wait(client.submit(rows, **options)))[column].to_pylist()
    assert [value for (value,) in query(url, f"SELECT {column} FROM docs ORDER BY custom_id")] == expected


@pytest.mark.parametrize("chunk", [None, 60])
def test_after_any_edits_and_broken_syncs_one_more_equals_a_fresh_load(sync, url, chunk):
    chance, ids, rows = random.Random(7), itertools.count(), {}
    options = {"chunk": chunk, "delete_missing": True, "allow_mass_delete": True}
    columns = "custom_id, stars, error_code" + ", chunk, chunk_start, chunk_end, text" * bool(chunk)
    execute, broken = Target.execute, 0

    def edit():
        key = chance.choice([*rows, next(ids), next(ids)])
        text = rows.get(key, {}).get("text", sentence(chance))
        text = chance.choice([text, f"{text}\n\n{sentence(chance)}", text.partition("\n\n")[0], "The same."])
        rows[key] = {"id": key, "text": text, "stars": chance.choice([None, 1, 2])}
        if len(rows) > 2 and chance.random() < 0.3:
            gone = rows.pop(chance.choice(list(rows)))
            rows.update({next(ids): gone} if chance.random() < 0.5 else {})

    def source():
        return [row | {"id": key} for key, row in rows.items()] + [{"id": "x", "text": "Kept.", "stars": 0}]

    for turn in range(6):
        for _ in range(3):
            edit()
            left = iter(range(chance.randrange(36)))

            def dying(target, statement, left=left):
                if next(left, None) is None:
                    raise KeyboardInterrupt
                return execute(target, statement)

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Target, "execute", dying)
                try:
                    sync(source(), **options)
                except KeyboardInterrupt:
                    broken += 1
        sync(source(), **options)
        sync(source(), **options, to_table=f"fresh{turn}")
        assert_same(url, "docs", f"fresh{turn}", columns=columns)
    assert 3 < broken < 18


def test_a_killed_sync_changes_nothing_and_two_do_not_interleave(cli, url, embedder):
    command = ["sync", cli.write(ROWS), "--model", embedder, "--to-table", "docs", "--to-url", url, "--json"]
    killed = cli.start(*command)
    with cli.backend() as backend:
        wait_until(backend.jobs.newest, "its job")
    killed.kill()
    with open_target(url) as target, target.reserve("docs", lambda: None):
        waiting = [cli.start(*command) for _ in range(2)]
        wait_until(lambda: all("Waiting for another sync" in each.log.read_text() for each in waiting))
        assert not target.columns_of("docs")
    assert [each.wait() for each in waiting] == [0, 0]
    assert sorted('"unchanged": 5' in each.log.read_text() for each in waiting) == [False, True]
    assert cli.jobs() == []


def test_in_a_thousand_documents_one_edit_computes_at_most_three_chunks(cli, postgres_url):
    chance, docs = random.Random(1), cli.folder / "docs"
    docs.mkdir()
    for number in range(999):
        (docs / f"{number}.md").write_text(f"# Note {number}\n\n{sentence(chance)}")
    paragraphs = [paragraph(chance, 5) for _ in range(40)]
    (docs / "long.md").write_text("\n\n".join(paragraphs))
    command = ["sync", docs, "--chunk", 64, "--model", MINILM, "--to-table", "docs", "--to-url", postgres_url, "--json"]
    first = cli(*command)
    assert json.loads(first.stdout)["new"] == 1000
    for statement in first.stderr.partition("try a search:\n")[2].splitlines()[:2] or ["no statement"]:
        query(postgres_url, statement)

    cli.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    again = cli.installed(*command)
    del cli.environment["PYTHONPROFILEIMPORTTIME"]
    assert [json.loads(again.stdout)[name] for name in ("unchanged", "computed")] == [1000, 0]
    assert " psycopg\n" in again.stderr
    assert " openvino\n" not in again.stderr

    for place in (0, 17, 39):
        paragraphs[place] += " " + sentence(chance)
        (docs / "long.md").write_text(text := "\n\n".join(paragraphs))
        assert 1 <= json.loads(cli(*command).stdout)["computed"] <= 3
    chunks = query(postgres_url, "SELECT chunk_start, chunk_end, text, embedding FROM docs WHERE custom_id = 'long.md'")
    assert [text[start:end] for start, end, *_ in chunks] == [chunk[2] for chunk in chunks]
    alone = [row["embedding"] for row in cli.run([{"text": chunk[2]} for chunk in chunks], MINILM)]
    np.testing.assert_allclose([numbers(chunk[3]) for chunk in chunks], alone, atol=1e-5)


def test_run_and_submit_load_a_table(cli, url, embedder):
    flags = [cli.write(ROWS), "--model", embedder, "--to-url", url, "--to-table"]
    assert "Loaded 5 rows" in cli("run", *flags, "docs").stderr
    job = cli("submit", *flags, "by_workers").stdout.strip()
    cli.start("worker", "--model", embedder)
    with cli.backend() as backend:
        wait_until(lambda: backend.jobs.get(job).load_due_at is None, "the load")
    assert cli.status(job)["status"] == "completed"
    assert_same(url, "docs", "by_workers")

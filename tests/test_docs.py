"""The manual against the program."""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from pyarrow import fs

from tests.core.writers.test_sql import numbers, query
from tests.support.command_line import PROGRAM
from tests.support.real_models import MINILM

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
RUNS = "<!-- tested -->\n"  # stands before each example that needs no other machine
EXAMPLE = re.compile(r"```(sh|python)\n(.*?)```\n(?:\n(?:[^`\n]+\n\n)?```\n(.*?)```)?", re.DOTALL)


def test_the_reference_is_current():
    written = subprocess.run([sys.executable, ROOT / "docs/make_reference.py"], capture_output=True, check=True).stdout
    assert (ROOT / "docs/reference.md").read_bytes() == written, "run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if RUNS in page.read_text(encoding="utf-8")], ids=lambda page: page.name
)
def test_the_examples_run(page, cli):
    (cli.folder / "examples").symlink_to(ROOT / "examples")
    run_examples(page.read_text(encoding="utf-8").split(RUNS)[1:], cli)


def test_the_corpus_jobs_run(cli, postgres_url, s3):
    texts, bucket = ["The printer is on fire", "I forgot my password"], s3.new_bucket()
    query(postgres_url, "CREATE TABLE tickets (id serial, body text)")
    with xlsxwriter.Workbook(cli.folder / "survey.xlsx") as book:
        sheet = book.add_worksheet("Answers")
        for number, row in enumerate([["Survey"], [], ["Ticket", "Comment"], *zip(["007", "008"], texts, strict=True)]):
            sheet.write_row(number, 0, row)
    (cli.folder / "handbook").mkdir()
    for number, text in enumerate(texts):
        query(postgres_url, f"INSERT INTO tickets (body) VALUES ('{text}')")
        (cli.folder / f"handbook/{number}.html").write_text(f"<p>{text}</p>")
        (part := cli.folder / "part").write_bytes(gzip.compress(json.dumps({"doc": {"body": text}}).encode()))
        fs.copy_files(str(part), bucket(f"dump/{number}.jsonl.gz"))
    cli.environment.update(MODEL=MINILM, DB=postgres_url)
    page = re.sub(r"s3://corpus/([^']+)", lambda url: bucket(url[1]), (ROOT / "docs/corpora.md").read_text("utf-8"))
    run_examples(page.split("<!-- tested with servers -->\n")[1:], cli)

    expected = [row["embedding"] for row in cli.run([{"text": text} for text in texts], MINILM)]
    found = [pq.read_table(cli.folder / name)["embedding"].to_pylist() for name in ("vectors", "survey.parquet")]
    found.append([row[0]["embedding"] for row in pq.read_table(cli.folder / "handbook.parquet")["chunks"].to_pylist()])
    for table in ("ticket_vectors", "passages"):
        cells = query(postgres_url, f"SELECT embedding FROM {table} ORDER BY custom_id")
        found.append([numbers(cell) for (cell,) in cells])
    np.testing.assert_allclose(found, [expected] * 5, atol=1e-5)


def run_examples(examples, cli):
    """In the order of the page and in one folder. What the page shows as an example's output must be printed."""
    environment = os.environ | cli.environment | {"PATH": f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}"}
    for example in examples:
        language, code, shown = EXAMPLE.match(example).groups()
        command = ["bash", "-euc", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=cli.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        for line in (shown or "").splitlines():
            assert line in done.stdout + done.stderr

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
from tests.support.command_line import PROGRAM, wait_until
from tests.support.real_models import MINILM
from tests.support.servers import free_port

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
CORPORA, CLUSTER_GUIDE = ROOT / "docs/corpora.md", ROOT / "docs/guides/run-a-cluster.md"  # these need servers
# A marker, a block of code, and perhaps its output, after at most one line of prose.
EXAMPLE = re.compile(
    r"<!-- (tested[\w ]*) -->\n```(sh|python)\n(.*?)```\n(?:\n(?:[^`\n]+\n\n)?```\n(.*?)```)?", re.DOTALL
)
VARYING = re.compile(r"batch_[0-9a-f]{16}")
DECIMAL = re.compile(r"(?<![\d.])\d+\.\d{3,}(?![\d.])")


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
    "page",
    [page for page in PAGES if page not in (CORPORA, CLUSTER_GUIDE) and EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, cli):
    run_examples(re.sub(r"(?<=[: ])8000\b", str(free_port()), page.read_text("utf-8")), cli)


def test_the_cluster_guide_runs(cluster_cli):
    page = CLUSTER_GUIDE.read_text("utf-8")
    cluster_cli.environment["OVBATCH_STORAGE_URL"] = str(cluster_cli.folder / "shared")
    assert set(re.findall(r"^export (\w+)=", page, re.MULTILINE)) == cluster_cli.environment.keys() - {"OVBATCH_HOME"}
    run_examples(page, cluster_cli)
    assert np.shape(pq.read_table(cluster_cli.folder / "vectors.parquet")["embedding"].to_pylist()) == (4, 384)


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
    run_examples(re.sub(r"s3://corpus/([^']+)", lambda url: bucket(url[1]), CORPORA.read_text("utf-8")), cli)

    expected = [row["embedding"] for row in cli.run([{"text": text} for text in texts], MINILM)]
    found = [pq.read_table(cli.folder / name)["embedding"].to_pylist() for name in ("vectors", "survey.parquet")]
    found.append([row[0]["embedding"] for row in pq.read_table(cli.folder / "handbook.parquet")["chunks"].to_pylist()])
    for table in ("ticket_vectors", "passages"):
        cells = query(postgres_url, f"SELECT embedding FROM {table} ORDER BY custom_id")
        found.append([numbers(cell) for (cell,) in cells])
    np.testing.assert_allclose(found, [expected] * 5, atol=1e-5)


def run_examples(page, cli):
    """In the order of the page and in one folder. What the page shows as an example's output must be printed."""
    (cli.folder / "examples").symlink_to(ROOT / "examples")
    cli.environment["PATH"] = f"{Path(PROGRAM).parent}{os.pathsep}{os.environ['PATH']}"
    examples = EXAMPLE.findall(page)
    assert len(examples) == page.count("<!-- tested") > 0
    for marker, language, code, shown in examples:
        process = cli.start(code, program=("bash", "-euc") if language == "sh" else (sys.executable, "-c"))
        if marker == "tested in the background":
            wait_for_output(process, shown)
        else:
            assert process.wait(600) == 0, process.log.read_text("utf-8")
        printed = process.log.read_text("utf-8")
        assert first_missing_line(shown, printed) is None, printed


def wait_for_output(process, shown):
    wait_until(
        lambda: process.poll() is not None or first_missing_line(shown, process.log.read_text("utf-8")) is None, shown
    )


def first_missing_line(shown, printed):
    """Each shown line must be part of a printed one, in order. `...` stands for what the page leaves out."""
    remaining = map(comparable, printed.splitlines())
    for line in shown.splitlines():
        wanted = comparable(line.strip().removeprefix("..."))
        if wanted and not any(contains(each, wanted) for each in remaining):
            return line
    return None


def comparable(line):
    return " ".join(VARYING.sub("*", line).split())


def contains(printed, shown):
    """Another processor may round a decimal's third place the other way."""
    found = re.search(f"({DECIMAL.pattern})".join(map(re.escape, DECIMAL.split(shown))), printed)
    expected = [float(number) for number in DECIMAL.findall(shown)]
    return found and [float(number) for number in found.groups()] == pytest.approx(expected, abs=0.0011)


@pytest.mark.parametrize(
    ("printed", "missing"),
    [
        ("batch_0123456789abcdef is completed\nspeed 9.5 rows/s\nyes    0.864  12", None),
        ("batch_0123456789abcdef is failed\nyes 0.863 12", "batch_d36ef36dc90640be is completed"),
        ("batch_0123456789abcdef is completed\nyes 0.866 12", "yes 0.863 12"),
        ("batch_0123456789abcdef is completed\nyes 0.863 13", "yes 0.863 12"),
        ("yes 0.863 12\nbatch_0123456789abcdef is completed", "yes 0.863 12"),
    ],
)
def test_shown_output_may_differ_only_in_ids_spacing_and_rounding(printed, missing):
    assert first_missing_line("batch_d36ef36dc90640be is completed\n...\nyes 0.863 12", printed) == missing

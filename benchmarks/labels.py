"""Labelling beside generating a JSON enum, and three questions beside one. Whole jobs, with loading left out.

python -m benchmarks.labels --data DIR [--model MODEL] [--rows 100] [--repeats 3]
"""

import argparse
import csv
import json
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.jobs import warm_workers
from benchmarks.timing import side_by_side
from ovbatch.connections import connect
from ovbatch.connections.submission import Submission
from ovbatch_core.protocol.arguments import parse_arguments
from ovbatch_core.settings import Settings
from ovbatch_core.writers.destination import Output
from tests.support.real_models import SMOLLM

TOPIC = {"question": "What is the topic of this article?", "labels": ["world", "sports", "business", "technology"]}
SENTIMENT = {"question": "What is the sentiment of this review?", "labels": ["negative", "positive"]}
QUESTIONS = [
    {"name": "topic", "instructions": TOPIC["question"], "choices": TOPIC["labels"]},
    {"name": "money", "instructions": "Does it mention money?"},
    {"name": "mood", "instructions": "How good is the news?", "levels": ["bad", "neutral", "good"]},
]
# No prompt can cost less than reading the text, with no question, and giving one token.
TEXT_ALONE = {"kind": "complete", "text_column": "text", "max_tokens": 1}
ARTICLES_IN_A_LONG_TEXT = 5


def as_json_enum(question: str, labels: list[str]) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"label": {"enum": labels}}, "required": ["label"]}
    return {
        "kind": "chat",
        "template": f'"{{text}}"\n\n{question} Answer in JSON, with one of these labels: {", ".join(labels)}.',
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema | {"additionalProperties": False}}},
    }


def job_seconds(model: str, texts: list[str], arguments: dict[str, Any]) -> float:
    """On a new worker, so that no text is cached."""
    options, reading = parse_arguments(arguments)

    def run(texts: list[str]) -> float:
        (source := Path(home, "rows.jsonl")).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        with connect(Settings(home=Path(home))) as jobs:
            started = time.perf_counter()
            submission = Submission(source, model=model, options=options, reading=reading)
            batch = jobs.wait(jobs.submit(submission).id, lambda _: None)
            jobs.write_results(batch.id, Output(Path(home, "results.jsonl")))
            assert batch.request_counts.completed == len(texts), batch
            return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as home, warm_workers(model, [()], {"home": home}, lambda: run(["Warm up."])):
        return run(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def first_rows(name: str) -> list[dict[str, str]]:
        with (options.data / name).open(encoding="utf-8", newline="") as file:
            return list(islice(csv.DictReader(file), options.rows))

    news = [f"{row['title']}. {row['body']}" for row in first_rows("label-ag-news.csv")]
    reviews = [row["text"] for row in first_rows("label-sst2.csv")]
    long_texts = list(map(" ".join, zip(*[iter(news)] * ARTICLES_IN_A_LONG_TEXT, strict=False)))
    comparisons = {
        "AG News": (news, {"JSON enum": as_json_enum(**TOPIC), "labels": TOPIC, "text alone": TEXT_ALONE}),
        "SST-2": (reviews, {"JSON enum": as_json_enum(**SENTIMENT), "labels": SENTIMENT, "text alone": TEXT_ALONE}),
        "long texts": (long_texts, {"three questions": {"questions": QUESTIONS}, "one question": TOPIC}),
    }
    for workload, (texts, jobs) in comparisons.items():
        contenders = {name: partial(job_seconds, options.model, texts, arguments) for name, arguments in jobs.items()}
        (first, slowest), *others = side_by_side(contenders, options.repeats).items()
        print(f"{workload}, {first}: {slowest}")
        for name, timing in others:
            print(f"{workload}, {name}: {timing}, {slowest.median / timing.median:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()

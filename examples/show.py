"""Prints the results of `make demo` beside the rows that they answer."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def answered(name: str) -> Iterator[tuple[Any, Any]]:
    """Results come in input order, one for each row."""
    rows, results = (
        map(json.loads, (folder / name).read_text(encoding="utf-8").splitlines())
        for folder in (Path(__file__).parent, Path(sys.argv[1]))
    )
    return zip(rows, results, strict=True)


print("\nMultiple choice: the likeliest answer and its logprob")
for row, result in answered("questions.jsonl"):
    best, question = result["best"], row["context"].removeprefix("Question: ").removesuffix("\nAnswer:")
    verdict = "right" if best == row["gold"] else "wrong"
    print(f"  {verdict}  {result['choice_logprobs'][best]:7.2f}  {question} ->{row['choices'][best]}")

print("\nCompletions")
for row, result in answered("prompts.jsonl"):
    prompt = row.get("prompt") or row["messages"][-1]["content"]
    print(f"  {prompt!r}\n    -> {result['completion']!r} ({result['finish_reason']})")

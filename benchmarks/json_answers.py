"""Generated tokens a second under a JSON schema, beside plain generation. Whole jobs, with loading left out.

    python -m benchmarks.json_answers [--model MODEL] [--rows 64] [--tokens 64] [--repeats 3]

Every row has the same prompt in all three jobs, and generates exactly --tokens tokens: the schema asks for more than
fits, and plain generation ignores the end of the text.
"""

import argparse
from functools import partial
from typing import Any

from benchmarks.jobs import job_seconds
from benchmarks.timing import side_by_side
from tests.support.real_models import SMOLLM

THINGS = ("kettle", "novel", "bicycle", "hotel", "camera", "sofa", "concert", "backpack")


def plain(_number: int) -> dict[str, Any]:
    return {"ignore_eos": True}


def with_schema(number: int) -> dict[str, Any]:
    properties = {
        "title": {"type": "string", "maxLength": 60 + number},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5 + number},
        "mood": {"enum": ["happy", "neutral", "angry"]},
        "date": {"type": "string", "format": "date"},
        "text": {"type": "string"},
    }
    review = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    schema = {"type": "array", "items": review, "minItems": 100}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reviews", "schema": schema}}}


CONTENDERS = {"plain": plain, "one schema": lambda _: with_schema(0), "a schema per row": with_schema}


def row(number: int, tokens: int, fields: dict[str, Any]) -> dict[str, Any]:
    """An OpenAI row, since JSON that the token limit cuts off does not fail it."""
    question = f"Order {number}: write reviews of a {THINGS[number % len(THINGS)]} as JSON."
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens, "temperature": 0, **fields}
    return {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    jobs = {}
    for name, fields in CONTENDERS.items():
        rows = [row(number, options.tokens, fields(number)) for number in range(options.rows)]
        jobs[name] = partial(job_seconds, options.model, rows, [row(options.rows, 4, fields(options.rows))])
    timings = side_by_side(jobs, options.repeats)
    for name, timing in timings.items():
        speed, share = options.rows * options.tokens / timing.median, timings["plain"].median / timing.median
        print(f"{name:<18} {timing}, {speed:,.0f} tokens/s, {share:.0%} of plain")


if __name__ == "__main__":
    main()

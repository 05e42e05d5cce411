"""Loads the JSONL files beside it, so that the tasks run from any working directory and need no network."""

import json
from pathlib import Path

from datasets import Dataset


def load(**splits):
    """The harness also passes the model's arguments, which name no split."""
    files = {name: Path(__file__).with_name(splits[name]) for name in ("test", "train") if name in splits}
    lines = {name: path.read_text(encoding="utf-8").splitlines() for name, path in files.items()}
    return {name: Dataset.from_list([json.loads(line) for line in texts]) for name, texts in lines.items()}

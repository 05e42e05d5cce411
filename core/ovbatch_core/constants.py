"""The values that users choose between. It imports nothing of weight, so that the command's help can list them."""

from typing import Literal

Precision = Literal["exact", "half", "int8", "int4"]
InputFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "text"]
RowKind = Literal["complete", "chat", "embed", "score"]
Side = Literal["left", "right"]

MAX_PRIORITY = 1000

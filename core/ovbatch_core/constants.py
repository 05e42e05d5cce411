"""The choices and bounds of options. It imports nothing heavy, so that `ovbatch --help` can list them quickly."""

from typing import Literal

Precision = Literal["exact", "auto", "half", "int8", "int4"]
DraftPrecision = Literal["half", "int8"]
InputKind = Literal["complete", "chat", "embed", "score", "label"]
Activation = Literal["softmax", "sigmoid", "identity"]
Side = Literal["left", "right"]
GoldForm = Literal["index", "index-from-1", "letter", "text"]

MAX_PRIORITY = 1000

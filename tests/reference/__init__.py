"""What transformers, lm-eval and sentence-transformers answer to the cases. `make reference` writes it again."""

import json
from pathlib import Path

TOLERANCE = 1e-3  # for each token's logprob


def reference_file(model):
    return Path(__file__).with_name(f"{model.rpartition('/')[2]}.json")


def stored_reference(model):
    return json.loads(reference_file(model).read_text(encoding="utf-8"))

"""The main loop of the schema process: one line of JSON in, one line of JSON out."""

import json
import signal
import sys
from functools import lru_cache
from typing import Any

from ovbatch_core.json_schemas.dialects import Schema, normalise
from ovbatch_core.json_schemas.grammar import compile_grammar
from ovbatch_core.json_schemas.process import CPU_SECONDS
from ovbatch_core.json_schemas.validation import Validator


def serve() -> None:
    for line in sys.stdin.buffer:
        # The signal ends the process. It counts processor time, so a busy machine fails no row.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        print(json.dumps(_reply(**json.loads(line))), flush=True)


def _reply(schema: str, answer: str | None = None) -> dict[str, Any]:
    try:
        definition, validator = _read(schema)
        if answer is not None:
            return {"violation": validator.violation(answer)}
        rule, warnings = compile_grammar(definition, validator.draft)
    except (ValueError, RecursionError) as error:
        return {"error": str(error)}
    return {"rule": rule, "warnings": warnings}


@lru_cache(maxsize=32)
def _read(schema: str) -> tuple[Schema, Validator]:
    definition = normalise(json.loads(schema))
    return definition, Validator(definition)

"""The main loop of the schema process: one line of JSON in, one line of JSON out."""

import faulthandler
import json
import signal
import sys
from functools import lru_cache
from typing import Any

from ovbatch_core.json_schemas.dialects import Schema, normalise
from ovbatch_core.json_schemas.grammar import compile_grammar
from ovbatch_core.json_schemas.process import CLOCK_SECONDS, CPU_SECONDS
from ovbatch_core.json_schemas.validation import Validator


def serve() -> None:
    for line in sys.stdin.buffer:
        # Either timer ends the process, even while native code holds the GIL.
        if sys.platform == "win32":
            faulthandler.dump_traceback_later(CLOCK_SECONDS, file=sys.stdout, exit=True)
        else:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # processor time, so a busy machine fails no row
        reply = _reply(**json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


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

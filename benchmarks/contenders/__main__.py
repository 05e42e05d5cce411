"""Hosts one contender: a line of JSON in, a line of JSON out."""

import importlib
import json
import os
import sys
import time
from contextlib import AbstractContextManager, nullcontext

from benchmarks.contenders import Setup


def main() -> None:
    # The libraries print, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    setup = Setup(**json.loads(sys.argv[2]))
    contender = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}").Contender(setup)
    with contender if isinstance(contender, AbstractContextManager) else nullcontext():
        for line in sys.stdin:
            request = json.loads(line)
            started = time.perf_counter()
            results = getattr(contender, setup.kind)(request["rows"], request["size"])
            reply = {"seconds": time.perf_counter() - started, "results": results, "version": contender.version}
            print(json.dumps(reply, default=lambda array: array.tolist()), file=answers)


if __name__ == "__main__":
    main()

"""Hosts one contender: a line of JSON in, and an empty line and a line of JSON out."""

import importlib
import json
import os
import sys
from contextlib import AbstractContextManager, nullcontext

from benchmarks.contenders import Setup


def main() -> None:
    # The libraries print, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    setup = Setup(**json.loads(sys.argv[2]))
    name = sys.argv[1] if "." in sys.argv[1] else f"benchmarks.contenders.{sys.argv[1]}"
    contender = importlib.import_module(name).Contender(setup)
    with contender if isinstance(contender, AbstractContextManager) else nullcontext():
        for line in sys.stdin:
            request = json.loads(line)
            results = getattr(contender, setup.kind)(request["rows"], request["size"])
            print(file=answers)
            reply = {"results": results, "version": contender.version}
            print(json.dumps(reply, default=lambda array: array.tolist()), file=answers)


if __name__ == "__main__":
    main()

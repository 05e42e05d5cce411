"""What a durable job costs beside bare inference. Loading is left out.

    python -m benchmarks.overhead --data DIR [--scorer MODULE] [WORKLOAD...]

Generation is timed beside openvino-genai's pipeline. Scoring is timed beside a module of your own, if you name one,
with the `Contender` that benchmarks/contenders describes.
"""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path

from benchmarks.answers import by_row, disagreement
from benchmarks.contenders import Setup
from benchmarks.hosted import OUTPUT, Hosted, Request, in_slices
from benchmarks.roster import OVBATCH, Entrant
from benchmarks.timing import first_rows
from benchmarks.workloads import Arithmetic
from tests.support.real_models import SMOLLM

STANDARD_ROWS = {
    "score-hellaswag": 50,
    "score-arc-easy": 100,
    "score-mmlu-5shot": 30,
    "generate-gsm8k": 64,
    "generate-gsm8k-5shot": 16,
}
ALL_AT_ONCE = Entrant("pipeline, all at once", ".venv-peers", "stock_genai", sizes=(0,))
RIVALS = {
    "generate-gsm8k": [ALL_AT_ONCE],
    "generate-gsm8k-5shot": [ALL_AT_ONCE],
}


def measure(workload: str, options: argparse.Namespace) -> None:
    kind = "score" if workload.startswith("score") else "generate"
    rows = first_rows(options.data / f"{workload}.jsonl", round(STANDARD_ROWS[workload] * options.scale))
    entrants = [OVBATCH, *RIVALS.get(workload, [])]
    if options.scorer and kind == "score":
        entrants.append(Entrant(options.scorer, ".venv", options.scorer))
    with ExitStack() as stack:
        hosts = [stack.enter_context(Hosted(each, Setup(SMOLLM, kind, "exact", each.variant))) for each in entrants]
        turns = in_slices({host: Request(rows, each.sizes[0]) for host, each in zip(hosts, entrants, strict=True)})
    ours, tokens = turns[hosts[0]], Arithmetic(SMOLLM, kind).scored_tokens(rows)
    print(f"{workload}, {len(rows)} rows")
    for host, entrant in zip(hosts, entrants, strict=True):
        turn = turns[host]
        fault = disagreement(kind, by_row(rows, kind, ours.results), by_row(rows, kind, turn.results), tokens)
        outcome = fault or f"{turn.seconds:.1f} s, {turn.seconds / ours.seconds:.2f} times ovbatch's"
        if fault:
            (kept := OUTPUT / f"{workload}.json").write_text(json.dumps([vars(ours), vars(turn)]))
            outcome += f"; both runs are in {kept}"
        print(f"  {entrant.name:<22} {outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(STANDARD_ROWS), help=", ".join(STANDARD_ROWS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scorer", metavar="MODULE")
    parser.add_argument("--scale", type=float, default=3, help="times the standard number of rows")
    options = parser.parse_args()
    for workload in options.workloads:
        measure(workload, options)


if __name__ == "__main__":
    main()

"""Tiny tasks, the settings that they run under, and what the harness's `hf` backend answered to them.

To store the answers again, where PyTorch is installed: python -m tests.cli.harness.local_tasks
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.real_models import GPT2, SMOLLM

# Otherwise each data set and metric that the harness loads is reported to a download counter.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

FOLDER = Path(__file__).with_name("tasks")
TASKS = ["tiny_choice", "tiny_choice_5shot", "tiny_last_word", "tiny_perplexity", "tiny_generation"]
ALL_TASKS = [*TASKS, "tiny_edges"]
TOLERANCE_PER_TOKEN = 1e-3
_STORED = Path(__file__).with_name("hf_answers.json")


@dataclass(frozen=True)
class Case:
    model_args: dict
    harness_args: dict = field(default_factory=dict)


CASES = {
    "gpt2": Case({"pretrained": GPT2}),
    "smollm": Case({"pretrained": SMOLLM}),
    "gpt2-short": Case({"pretrained": GPT2, "max_length": 14}),
    "gpt2-short-with-bos": Case({"pretrained": GPT2, "max_length": 14, "add_bos_token": True}),
    "smollm-chat": Case({"pretrained": SMOLLM}, {"apply_chat_template": True, "system_instruction": "Be brief."}),
}


def evaluate(model, tasks=TASKS, **arguments):
    """Each task's metrics, and its answers in the order of its requests."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(FOLDER), include_defaults=False)
    report = simple_evaluate(model=model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **arguments)
    return {task: _outcome(report["results"][task], report["samples"][task]) for task in tasks}


def evaluate_with_hf(case, tasks=ALL_TASKS):
    """With the number of tokens that each answer scores, which sets its tolerance."""
    from lm_eval.models.huggingface import HFLM

    model = HFLM(**case.model_args, device="cpu", dtype="float32")
    outcomes = evaluate(model, tasks, **case.harness_args)
    for outcome in outcomes.values():
        outcome["tokens"] = [_scored_tokens(model, *request) for request in outcome.pop("requests")]
    return outcomes


def stored(case_name):
    return json.loads(_STORED.read_bytes())[case_name]


def assert_same(outcomes, reference):
    for task, outcome in outcomes.items():
        expected = reference[task]
        assert outcome["metrics"] == pytest.approx(expected["metrics"], rel=TOLERANCE_PER_TOKEN), task
        for answer, wanted, tokens in zip(outcome["answers"], expected["answers"], expected["tokens"], strict=True):
            assert answer == pytest.approx(wanted, abs=TOLERANCE_PER_TOKEN * tokens), task


def _outcome(result, samples):
    metrics = {name.removesuffix(",none"): float(value) for name, value in result.items() if _is_metric(name)}
    answers = [answer for sample in samples for answer in sample["filtered_resps"]]
    return {
        "metrics": metrics,
        "answers": [list(answer) if isinstance(answer, tuple) else answer for answer in answers],
        "requests": [request for sample in samples for request in sample["arguments"]],
    }


def _is_metric(name):
    return name.endswith(",none") and "_stderr" not in name


def _scored_tokens(model, text, second=None):
    if second is None:
        return len(model.tok_encode(text))
    if not isinstance(second, str):
        return 0
    return len(model._encode_pair(text, second)[1] if text else model.tok_encode(second, add_special_tokens=False))


if __name__ == "__main__":
    cases = {name: evaluate_with_hf(case) for name, case in CASES.items()}
    blocks = []
    for name, outcomes in cases.items():
        lines = ",\n".join(f'    "{task}": {json.dumps(outcome)}' for task, outcome in outcomes.items())
        blocks.append(f'  "{name}": {{\n{lines}\n  }}')
    _STORED.write_text("{\n" + ",\n".join(blocks) + "\n}\n")

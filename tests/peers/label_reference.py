"""Computes the probabilities of labels with transformers alone. Run as a module, it stores them."""

import json

import torch

from tests.peers.reference import LanguageReference
from tests.reference import label_cases, reference_file
from tests.support.real_models import SMOLLM


def probabilities(model, case):
    turns = [{"role": "user", "content": case["message"]}, {"role": "assistant", "content": case["reply"]}]
    prompt = model.tokenizer.apply_chat_template(turns, continue_final_message=True, tokenize=False)
    start, totals = len(model.tokenizer.encode(prompt)), []
    for label in case["labels"]:
        tokens = model.tokenizer.encode(f"{prompt} {label}")
        logprobs = model.logits(tokens).log_softmax(-1)
        totals.append(sum(logprobs[at - 1, tokens[at]] for at in range(start, len(tokens))))
    return [round(value, 6) for value in torch.stack(totals).softmax(0).tolist()]


if __name__ == "__main__":
    reference = LanguageReference(SMOLLM)
    values = {"probabilities": [probabilities(reference, case) for case in label_cases.CASES]}
    reference_file("labels").write_text(json.dumps(values) + "\n")

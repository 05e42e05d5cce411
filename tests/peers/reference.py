"""Computes the reference values with no part of ovbatch. Run as a module, it stores them."""

import json
from collections import Counter

import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from sentence_transformers import SentenceTransformer

from tests.reference import cases, reference_file
from tests.support.real_models import GPT2, MINILM, SMOLLM


class LanguageReference:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        self.harness = HFLM(self.model, tokenizer=self.tokenizer, batch_size=1)

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def echo(self, text):
        encoding = self.tokenizer(text, return_offsets_mapping=True)
        tokens = encoding["input_ids"]
        logprobs = self.logits(tokens).log_softmax(-1)[:-1]
        best = logprobs.topk(5)
        return {
            "tokens": tokens,
            "logprobs": [row[token].item() for row, token in zip(logprobs, tokens[1:], strict=True)],
            "top_texts": [[self.tokenizer.decode(token) for token in row] for row in best.indices.tolist()],
            "top_logprobs": best.values.tolist(),
        }

    def greedy(self, tokens, **options):
        """OpenAI's penalties are applied by its published formula, as transformers has none."""

        def openai_penalties(so_far, logits):
            for token, count in Counter(so_far[0, len(tokens) :].tolist()).items():
                logits[0, token] -= count * options.get("frequency_penalty", 0) + options.get("presence_penalty", 0)
            for token, bias in options.get("logit_bias", {}).items():
                logits[0, int(token)] += bias
            return logits

        whole = self.model.generate(
            torch.tensor([tokens]),
            attention_mask=torch.ones(1, len(tokens)),
            do_sample=False,
            max_new_tokens=cases.NEW_TOKENS,
            repetition_penalty=float(options.get("repetition_penalty", 1)),
            logits_processor=[openai_penalties],
            pad_token_id=self.tokenizer.eos_token_id,
        )[0].tolist()
        new = whole[len(tokens) :]
        logprobs = self.logits(whole).log_softmax(-1)[len(tokens) - 1 : -1]
        return {
            "text": self.tokenizer.decode(new, skip_special_tokens=True),
            "finish_reason": "stop" if new[-1] == self.tokenizer.eos_token_id else "length",
            "prompt_tokens": len(tokens),
            "logprobs": [row[token].item() for row, token in zip(logprobs, new, strict=True)],
        }

    def chances(self, options):
        logits = self.logits(self.tokenizer.encode(cases.SAMPLED_PROMPT))[-1:]
        for name, warper in [
            ("temperature", lambda value: transformers.TemperatureLogitsWarper(float(value))),
            ("top_k", transformers.TopKLogitsWarper),
            ("top_p", transformers.TopPLogitsWarper),
            ("min_p", transformers.MinPLogitsWarper),
        ]:
            if name in options:
                logits = warper(options[name])(None, logits)
        chances = logits[0].softmax(-1)
        return {self.tokenizer.decode(token): chances[token].item() for token in chances.nonzero()[:, 0].tolist()}

    def values(self):
        encode, harness = self.tokenizer.encode, self.harness
        chats = cases.CHATS if self.tokenizer.chat_template else []
        templated = (self.tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats)
        whole_texts = [*cases.TEXTS, cases.LONG_TEXT]
        return {
            "echoes": [self.echo(text) for text in cases.TEXTS],
            "pairs": harness.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in cases.PAIRS]),
            "whole_texts": harness.loglikelihood_rolling([Instance("rolling", {}, (text,), 0) for text in whole_texts]),
            "completions": [self.greedy(encode(prompt)) for prompt in cases.PROMPTS],
            "chats": [self.greedy(encoding["input_ids"]) for encoding in templated],
            "unpenalised": self.greedy(encode(cases.PENALISED_PROMPT)),
            "penalised": [self.greedy(encode(cases.PENALISED_PROMPT), **options) for options in cases.PENALTIES],
            "chances": [self.chances(options) for options in cases.FILTERS],
        }


def live_reference(model):
    if model == MINILM:
        values = {"vectors": SentenceTransformer(model, device="cpu").encode(cases.TO_EMBED).tolist()}
    else:
        values = LanguageReference(model).values()
    return json.loads(json.dumps(values), parse_float=lambda text: round(float(text), 6))


if __name__ == "__main__":
    for model in (SMOLLM, GPT2, MINILM):
        parts = (f"{json.dumps(name)}: {json.dumps(part)}" for name, part in live_reference(model).items())
        reference_file(model).write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")

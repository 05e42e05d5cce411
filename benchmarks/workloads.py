"""The standard workloads, and the arithmetic that no way of running one can avoid."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoTokenizer

from benchmarks.contenders import GENERATED_TOKENS, MAX_CLASSIFIER_TOKENS, TOPIC_QUESTION, TOPICS, Kind, Row, pairs
from benchmarks.timing import first_rows
from ovbatch_core.domain.questions import Label, Question
from ovbatch_core.settings import read_settings
from ovbatch_worker.inference.parts.labels import label_prompt
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.tokenizer import Tokenizer

_DOCUMENTS = 10
_QUERY_WORDS = 8
_EXTRACTION = (
    "Answer in JSON with the organisation that the article is about, the place, its topic "
    f"({', '.join(TOPICS)}), and whether it mentions money."
)


@dataclass(frozen=True)
class Workload:
    title: str
    file: str
    kind: Kind
    row_count: int  # enough to keep ovbatch busy for 10 s on two cores
    slowdown: int = 1  # about how many times as long a peer takes, which sets the first round's slices
    passes: int = 1  # for a file that is too short; within one pass, ovbatch would compute repeated rows once

    def scaled(self, scale: float) -> "Workload":
        if self.passes > 1 and scale > 1:
            return replace(self, passes=round(self.passes * scale))
        return replace(self, row_count=max(1, round(self.row_count * scale)))

    def whole(self) -> "Workload":
        return replace(self, title=f"{self.title}, whole file", row_count=sys.maxsize)

    def rows(self, data: Path, model: str) -> list[Row]:
        if self.kind in ("classify", "label", "extract"):
            with (data / f"{self.file}.csv").open(encoding="utf-8", newline="") as file:
                records = islice(csv.DictReader(file), self.row_count)
                texts = [row.get("text") or f"{row['title']}. {row['body']}" for row in records]
            return [{"text": text} for text in texts] if self.kind == "classify" else self._prompted(texts, model)
        if self.kind == "rerank":
            texts = [row["text"] for row in first_rows(data / f"{self.file}.jsonl", self.row_count * _DOCUMENTS)]
            lists = (texts[start : start + _DOCUMENTS] for start in range(0, len(texts), _DOCUMENTS))
            return [{"query": " ".join(each[0].split()[:_QUERY_WORDS]), "documents": each} for each in lists]
        return first_rows(data / f"{self.file}.jsonl", self.row_count)

    def _prompted(self, texts: list[str], model: str) -> list[Row]:
        """The peers get the prompt that ovbatch writes for a label. All get the same one for extraction."""
        tokenizer = Tokenizer(prepare(model, read_settings().model_cache))
        if self.kind == "label":
            question, choices = Question("choice", TOPIC_QUESTION, tuple(map(Label, TOPICS))), [f" {t}" for t in TOPICS]
            return [
                {"text": text, "context": label_prompt(text, question, None, tokenizer), "choices": choices}
                for text in texts
            ]
        asked = [f'{_EXTRACTION}\n\n"{text}"\n' for text in texts]
        if tokenizer.has_chat_template:
            asked = [tokenizer.render_chat([{"role": "user", "content": message}]) for message in asked]
        return [{"prompt": prompt} for prompt in asked]


WORKLOADS = (
    Workload("HellaSwag", "score-hellaswag", "score", 36, slowdown=3),
    Workload("ARC-Easy", "score-arc-easy", "score", 180, slowdown=4),
    Workload("MMLU 5-shot", "score-mmlu-5shot", "score", 130, slowdown=10),
    Workload("AG News labels", "label-ag-news", "label", 100, slowdown=2),
    Workload("AG News extraction", "label-ag-news", "extract", 64),
    Workload("GSM8K", "generate-gsm8k", "generate", 64),
    Workload("GSM8K 5-shot", "generate-gsm8k-5shot", "generate", 32),
    Workload("STS-B", "embed-stsb", "embed", 2758, passes=2),
    Workload("WikiText", "embed-wikitext", "embed", 700),
    Workload("WikiText reranking", "embed-wikitext", "rerank", 60),
    Workload("SST-2", "label-sst2", "classify", 872),
)


class Arithmetic:
    """Counts for a model of the family of Llama, GPT-NeoX, GPT-2 or BERT."""

    def __init__(self, model: str, kind: Kind) -> None:
        self._kind = kind
        self._is_encoder = kind in ("embed", "rerank", "classify")
        self._tokenizer = AutoTokenizer.from_pretrained(model).backend_tokenizer
        self._tokenizer.no_padding()
        config = AutoConfig.from_pretrained(model)
        width, layers, heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
        kv_width = width * getattr(config, "num_key_value_heads", heads) // heads
        is_gated = not self._is_encoder and config.model_type not in ("gpt_neox", "gpt2")
        hidden = getattr(config, "hidden_dim", 0) or getattr(config, "intermediate_size", 4 * width)
        inner = (3 if is_gated else 2) * hidden
        self._per_token = 2 * layers * width * (2 * width + 2 * kv_width + inner)
        self._per_pair = 4 * layers * width
        self._per_prediction = 2 * width * config.vocab_size
        self.parameter_count = (self._per_token + self._per_prediction) // 2
        if kind == "embed":
            self._tokenizer.enable_truncation(_json(model, "sentence_bert_config.json")["max_seq_length"])
        elif self._is_encoder:
            self._tokenizer.enable_truncation(MAX_CLASSIFIER_TOKENS)

    def tokens(self, rows: Sequence[Row]) -> int:
        """As they are sent, with nothing shared."""
        return sum(len(tokens) for tokens, _ in self._sequences(rows))

    def scored_tokens(self, rows: Sequence[Row]) -> list[int]:
        return [len(tokens) - given for tokens, given in self._sequences(rows)]

    def flops(self, rows: Sequence[Row]) -> float:
        """Each distinct prefix or text once, no padding, and the output head only where a token is predicted."""
        if self._is_encoder:
            lengths = map(len, {tuple(tokens) for tokens, _ in self._sequences(rows)})
            return sum(length * (self._per_token + length * self._per_pair) for length in lengths)
        seen: dict[int, int] = {}
        predicting: set[int] = set()
        for tokens, context in self._sequences(rows):
            prefixes = list(accumulate(tokens[:-1], lambda before, token: hash((before, token))))
            seen.update(zip(prefixes, range(1, len(tokens)), strict=True))
            predicting.update(prefixes[context - 1 :])
        body = len(seen) * self._per_token + sum(seen.values()) * self._per_pair
        return body + len(predicting) * self._per_prediction

    def _sequences(self, rows: Sequence[Row]) -> Iterable[tuple[list[int], int]]:
        """Each one's tokens, and how many of them are given and not predicted."""
        if self._kind == "rerank":
            yield from ((pair.ids, len(pair)) for pair in self._tokenizer.encode_batch(pairs(list(rows))))
            return
        for number, row in enumerate(rows):
            given = self._tokenizer.encode(row.get("context") or row.get("prompt") or row["text"]).ids
            if "choices" in row:
                yield from ((self._tokenizer.encode(row["context"] + end).ids, len(given)) for end in row["choices"])
            else:
                yield given + [-2 - number] * GENERATED_TOKENS * (self._kind == "generate"), len(given)


def _json(model: str, name: str) -> Any:
    return json.loads(Path(hf_hub_download(model, name)).read_bytes())

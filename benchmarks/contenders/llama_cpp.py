"""llama.cpp as llama-cpp-python builds it for this processor, through its C interface, which can run a batch.

As in llama-perplexity, a question's choices share its context. As in llama-parallel, prompts share their common start.
"""

import ctypes
import json
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

import gguf
import llama_cpp as c
import numpy as np
from huggingface_hub import snapshot_download
from llama_cpp.llama_grammar import json_schema_to_gbnf
from tokenizers import Tokenizer

from benchmarks.contenders import (
    CORES,
    GENERATED_TOKENS,
    MAX_EXTRACTED_TOKENS,
    SCHEMA,
    TOPICS,
    Row,
    Setup,
    first_tokens,
    sequences,
)
from benchmarks.contenders.gguf_file import write_gguf

_MAX_BATCH = 8192
_MAX_SEQUENCES = 64
_MATRIX_TYPES = {"exact": "F32", "half": "BF16", "int8": "Q8_0"}
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])

Entry = tuple[int, int, list[int], bool]
"""A token, its position, the sequences that it belongs to, and whether its logits are wanted."""
Choose = Callable[[int, np.ndarray], int | None]
"""From a sequence's number and its logits, its next token; None ends it."""


class Contender:
    version = f"llama-cpp-python {c.__version__}"

    def __init__(self, setup: Setup) -> None:
        checkpoint = Path(snapshot_download(setup.model, allow_patterns=["*.json", "model*.safetensors"]))
        matrix_type, is_exact = _MATRIX_TYPES[setup.precision], setup.precision == "exact"
        if not (file := setup.converted(f"{matrix_type}.gguf")).exists():
            write_gguf(checkpoint, file, gguf.GGMLQuantizationType[matrix_type])
        self._tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        c.llama_backend_init()
        options = c.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_seq_max = 2 * _MAX_BATCH, _MAX_BATCH, _MAX_SEQUENCES
        options.n_threads = options.n_threads_batch = CORES
        options.kv_unified = True
        options.type_k = options.type_v = c.GGML_TYPE_F32 if is_exact else c.GGML_TYPE_F16
        options.flash_attn_type = int(not is_exact)  # in float32 it moves a logprob by up to 0.014
        model = c.llama_model_load_from_file(bytes(file), c.llama_model_default_params())
        self._vocabulary = c.llama_model_get_vocab(model)
        self._context = c.llama_init_from_model(model, options)
        self._batch = c.llama_batch_init(_MAX_BATCH, 0, _MAX_SEQUENCES)

    def score(self, rows: list[Row], size: None) -> list[float]:
        return [logprob for row in rows for logprob in self._score(sequences([row], self._encode))]

    def label(self, rows: list[Row], size: int) -> list[str]:
        tokens, prompts = first_tokens(self._encode), [row["context"] for row in rows]
        chosen = self._generate(prompts, size, 1, lambda _, logits: tokens[logits[tokens].argmax()])
        return [TOPICS[tokens.index(token)] for (token,) in chosen]

    def generate(self, rows: list[Row], size: int) -> list[str]:
        prompts = [row["prompt"] for row in rows]
        generated = self._generate(prompts, size, GENERATED_TOKENS, lambda _, logits: int(logits.argmax()))
        return self._tokenizer.decode_batch(list(generated))

    def extract(self, rows: list[Row], size: int) -> list[str]:
        rules = json_schema_to_gbnf(json.dumps(SCHEMA)).encode()
        grammars = [c.llama_sampler_init_grammar(self._vocabulary, rules, b"root") for _ in rows]

        def choose(number: int, logits: np.ndarray) -> int | None:
            """As in llama.cpp's own programs, the grammar judges every token only if it refuses the best one."""
            token = _best_allowed(grammars[number], logits, logits.argmax(keepdims=True))
            if token is None:
                token = _best_allowed(grammars[number], logits, np.arange(len(logits)))
            if token is None or c.llama_vocab_is_eog(self._vocabulary, token):
                return None
            c.llama_sampler_accept(grammars[number], token)
            return token

        generated = list(self._generate([row["prompt"] for row in rows], size, MAX_EXTRACTED_TOKENS, choose))
        for grammar in grammars:
            c.llama_sampler_free(grammar)
        return self._tokenizer.decode_batch(generated)

    def _score(self, choices: list[tuple[list[int], int]]) -> list[float]:
        context = choices[0][1]
        entries = self._start(choices[0][0][:context], len(choices), wants_last=True)
        for number, (tokens, _) in enumerate(choices):
            entries += [(tokens[at], at, [number], True) for at in range(context, len(tokens) - 1)]
        logits = self._decode(entries)
        logits -= logits.max(axis=1, keepdims=True)
        log_sums, later = np.log(np.exp(logits).sum(axis=1)), iter(range(1, len(logits)))
        sums = []
        for tokens, _ in choices:
            places = [0, *(next(later) for _ in tokens[context + 1 :])]
            sums.append(float((logits[places, tokens[context:]] - log_sums[places]).sum()))
        return sums

    def _generate(self, texts: list[str], size: int, limit: int, choose: Choose) -> Iterator[list[int]]:
        for first in range(0, len(texts), size):
            prompts = [self._encode(text) for text in texts[first : first + size]]
            columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
            common = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
            entries = self._start(common, len(prompts), wants_last=False)
            for n, prompt in enumerate(prompts):
                entries += [(prompt[at], at, [n], at == len(prompt) - 1) for at in range(len(common), len(prompt))]
            generated: list[list[int]] = [[] for _ in prompts]
            while entries:
                running = [owners[0] for _, _, owners, is_wanted in entries if is_wanted]
                all_logits, entries = self._decode(entries), []
                for n, logits in zip(running, all_logits, strict=True):
                    if (token := choose(first + n, logits)) is not None:
                        generated[n].append(token)
                        if len(generated[n]) < limit:
                            entries.append((token, len(prompts[n]) + len(generated[n]) - 1, [n], True))
            yield from generated

    def _start(self, shared: list[int], count: int, *, wants_last: bool) -> list[Entry]:
        c.llama_memory_clear(c.llama_get_memory(self._context), False)
        return [
            (token, at, list(range(count)), wants_last and at == len(shared) - 1) for at, token in enumerate(shared)
        ]

    def _decode(self, entries: list[Entry]) -> np.ndarray:
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, owners, is_wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, is_wanted
            batch.n_seq_id[index] = len(owners)
            for place, owner in enumerate(owners):
                batch.seq_id[index][place] = owner
        if status := c.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        shape = sum(entry[3] for entry in entries), c.llama_vocab_n_tokens(self._vocabulary)
        return np.ctypeslib.as_array(c.llama_get_logits(self._context), shape)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids


def _best_allowed(grammar: object, logits: np.ndarray, tokens: np.ndarray) -> int | None:
    candidates = np.zeros(len(tokens), _CANDIDATE)
    candidates["id"], candidates["logit"] = tokens, logits[tokens]
    array = c.llama_token_data_array(candidates.ctypes.data_as(c.llama_token_data_p), len(tokens), -1, False)
    c.llama_sampler_apply(grammar, ctypes.byref(array))
    best = candidates[candidates["logit"].argmax()]
    return int(best["id"]) if best["logit"] > -np.inf else None

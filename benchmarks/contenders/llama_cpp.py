"""llama.cpp, through its C interface, since its own programs print no logprobs of given text.

As in llama-perplexity, a question's choices share its context. As in llama-parallel, prompts share their common start.
"""

import os
import sys
from itertools import takewhile
from pathlib import Path

import cffi
import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.contenders import CORES, GENERATED_TOKENS, Row, Setup, sequences
from benchmarks.contenders.gguf_file import write_gguf

_MAX_BATCH = 8192
_MAX_SEQUENCES = 64
_DECLARATIONS = """
enum ggml_type { GGML_TYPE_F32, GGML_TYPE_BF16, ... };
enum llama_flash_attn_type { LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED, ... };
struct llama_model_params { ...; };
struct llama_context_params {
    uint32_t n_ctx, n_batch, n_seq_max; int32_t n_threads, n_threads_batch; bool kv_unified;
    enum ggml_type type_k, type_v; enum llama_flash_attn_type flash_attn_type; ...;
};
struct llama_batch { int32_t n_tokens, *token, *pos, *n_seq_id, **seq_id; int8_t *logits; ...; };
void llama_backend_init(void);
struct llama_model_params llama_model_default_params(void);
struct llama_context_params llama_context_default_params(void);
void *llama_model_load_from_file(const char *, struct llama_model_params);
void *llama_init_from_model(void *, struct llama_context_params);
void *llama_get_memory(void *);
void llama_memory_clear(void *, bool);
struct llama_batch llama_batch_init(int32_t, int32_t, int32_t);
int32_t llama_decode(void *, struct llama_batch);
float *llama_get_logits(void *);
"""

Entry = tuple[int, int, list[int], bool]
"""A token, its position, the sequences that it belongs to, and whether its logits are wanted."""


class Contender:
    version = " ".join(next(Path(sys.prefix).glob("conda-meta/llama.cpp-*")).name.split("-")[:2])

    def __init__(self, setup: Setup) -> None:
        checkpoint = Path(snapshot_download(setup.model, allow_patterns=["*.json", "model.safetensors"]))
        file = setup.converted("bf16.gguf" if setup.is_half else "f32.gguf")
        if not file.exists():
            write_gguf(checkpoint, file, is_half=setup.is_half)
        self._tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        os.chdir(file.parent)  # or setuptools, which compiles the binding, would take this project for its own
        self._ffi = cffi.FFI()
        self._ffi.cdef(_DECLARATIONS)
        self._c = c = self._ffi.verify(
            "#include <llama.h>",
            tmpdir=str(setup.converted("cffi")),
            include_dirs=[f"{sys.prefix}/include"],
            library_dirs=[f"{sys.prefix}/lib"],
            libraries=["llama"],
        )
        c.llama_backend_init()
        options = c.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_seq_max = 2 * _MAX_BATCH, _MAX_BATCH, _MAX_SEQUENCES
        options.n_threads = options.n_threads_batch = CORES
        options.kv_unified = True
        options.type_k = options.type_v = c.GGML_TYPE_BF16 if setup.is_half else c.GGML_TYPE_F32
        options.flash_attn_type = int(setup.is_half)  # in float32 it moves a logprob by up to 0.014
        model = c.llama_model_load_from_file(bytes(file), c.llama_model_default_params())
        self._context = c.llama_init_from_model(model, options)
        self._batch = c.llama_batch_init(_MAX_BATCH, 0, _MAX_SEQUENCES)

    def score(self, rows: list[Row], size: None) -> list[float]:
        return [logprob for row in rows for logprob in self._score(sequences([row], self._encode))]

    def generate(self, rows: list[Row], size: int) -> list[str]:
        prompts = [self._encode(row["prompt"]) for row in rows]
        generated = [tokens for at in range(0, len(prompts), size) for tokens in self._greedy(prompts[at : at + size])]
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

    def _greedy(self, prompts: list[list[int]]) -> list[list[int]]:
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        common = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        entries = self._start(common, len(prompts), wants_last=False)
        for number, prompt in enumerate(prompts):
            entries += [(prompt[at], at, [number], at == len(prompt) - 1) for at in range(len(common), len(prompt))]
        steps = []
        for step in range(GENERATED_TOKENS):
            steps.append(self._decode(entries).argmax(axis=1).tolist())
            entries = [(token, len(prompts[n]) + step, [n], True) for n, token in enumerate(steps[-1])]
        return np.transpose(steps).tolist()

    def _start(self, shared: list[int], count: int, *, wants_last: bool) -> list[Entry]:
        self._c.llama_memory_clear(self._c.llama_get_memory(self._context), False)
        return [
            (token, at, list(range(count)), wants_last and at == len(shared) - 1) for at, token in enumerate(shared)
        ]

    def _decode(self, entries: list[Entry]) -> np.ndarray:
        batch = self._batch
        batch.n_tokens = len(entries)
        for index, (token, position, owners, is_wanted) in enumerate(entries):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, is_wanted
            batch.n_seq_id[index], batch.seq_id[index][0 : len(owners)] = len(owners), owners
        if status := self._c.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        count, width = sum(entry[3] for entry in entries), self._tokenizer.get_vocab_size()
        memory = self._ffi.buffer(self._c.llama_get_logits(self._context), 4 * count * width)
        return np.frombuffer(memory, np.float32).reshape(count, width)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

"""Builds the tokenizer that a GGUF file describes.

transformers' reader of GGUF needs PyTorch, and its converters ignore the file's pre-tokenizer.
"""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ovbatch_worker.models.gguf.reader import GgufFile

_PREFIX = "tokenizer.ggml."
_SPACE = "▁"
# A file has room for one end-of-text token, and is often without the others that its model ends a turn with.
_END_PIECES = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}


@dataclass(frozen=True)
class _PreTokenizer:
    """How byte-level BPE splits a text into words. The file only names it."""

    patterns: tuple[str, ...]
    prefers_whole_words: bool = False
    adds_bos: bool = False  # where the file does not say
    composes_accents: bool = False


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _PreTokenizer((_LLAMA3_WORDS,), prefers_whole_words=True, adds_bos=True)
_QWEN2 = _PreTokenizer((_LLAMA3_WORDS.replace("{1,3}", ""),), composes_accents=True)
_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2_WORDS,)),
    "smollm": _PreTokenizer((r"\p{N}", _GPT2_WORDS)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
}


def check_tokenizer(file: GgufFile) -> None:
    model = file[f"{_PREFIX}model"]
    if model not in ("gpt2", "llama"):
        raise file.unsupported(f"has a tokenizer of the kind {model}, and ovbatch knows gpt2 and llama")
    if model == "gpt2" and (name := file[f"{_PREFIX}pre"]) not in _PRE_TOKENIZERS:
        raise file.unsupported(f"has the pre-tokenizer {name}, and ovbatch knows {', '.join(_PRE_TOKENIZERS)}")
    for key in ("remove_extra_whitespaces", "precompiled_charsmap"):
        if file.metadata.get(_PREFIX + key):
            raise file.unsupported(f"sets {_PREFIX}{key}, which ovbatch does not follow")


def read_tokenizer(file: GgufFile) -> Any:
    pieces, types = file[f"{_PREFIX}tokens"], file[f"{_PREFIX}token_type"]
    if len(set(pieces)) < len(pieces):
        raise file.unsupported("has two tokens with the same text")
    pre_tokenizer = _PRE_TOKENIZERS[file[f"{_PREFIX}pre"]] if file[f"{_PREFIX}model"] == "gpt2" else None
    backend = _byte_level(file, pre_tokenizer) if pre_tokenizer else _sentencepiece(file)
    backend.add_tokens(
        [
            AddedToken(piece, special=kind != TokenType.USER_DEFINED, normalized=False)
            for piece, kind in zip(pieces, types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    adds = {"bos": pre_tokenizer.adds_bos if pre_tokenizer else True, "eos": False}
    added = {
        role: file[f"{_PREFIX}{role}_token_id"]
        for role, default in adds.items()
        if file.metadata.get(f"{_PREFIX}add_{role}_token", default)
    }
    backend.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part not in adds or part in added],
        special_tokens=[{"id": role, "ids": [token], "tokens": [pieces[token]]} for role, token in added.items()],
    )
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    named = {name: file.metadata.get(f"{_PREFIX}{role}_token_id") for name, role in roles.items()}
    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": template
        for key, template in file.metadata.items()
        if f"{key}.".startswith("tokenizer.chat_template.")
    }
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=templates if len(templates) > 1 else templates.get("default"),
        **{name: pieces[token] for name, token in named.items() if token is not None and 0 <= token < len(pieces)},
    )


def end_tokens(file: GgufFile) -> list[int]:
    stated = {file.metadata.get(f"{_PREFIX}{role}_token_id") for role in ("eos", "eot", "eom")}
    return [token for token, piece in enumerate(file[f"{_PREFIX}tokens"]) if token in stated or piece in _END_PIECES]


def _byte_level(file: GgufFile, words: _PreTokenizer) -> Tokenizer:
    vocabulary = {piece: token for token, piece in enumerate(file[f"{_PREFIX}tokens"])}
    merges = [tuple(merge.split(" ")) for merge in file[f"{_PREFIX}merges"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=words.prefers_whole_words))
    if words.composes_accents:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(file: GgufFile) -> Tokenizer:
    """SentencePiece has no list of merges: it joins the two neighbours whose union has the best score."""
    pieces, scores = file[f"{_PREFIX}tokens"], file[f"{_PREFIX}scores"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    by_score = sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
    splits = ((piece[:cut], piece[cut:]) for piece in by_score for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    normalising = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.metadata.get(f"{_PREFIX}add_space_prefix", True):
        normalising.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(normalising), decoders.Sequence(decoding)
    return backend

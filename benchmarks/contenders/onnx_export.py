"""Exports a classifier and its tokenizer for ONNX Runtime, whose own environment has no PyTorch."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class _Classifier(torch.nn.Module):
    """transformers cannot trace its own making of the mask, so this gives it one that is ready to add."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")

    def forward(self, input_ids: torch.Tensor, mask: torch.Tensor, token_types: torch.Tensor) -> torch.Tensor:
        bias = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * torch.finfo(torch.float32).min
        types = {"token_type_ids": token_types} if hasattr(self.model.config, "type_vocab_size") else {}
        return self.model(input_ids=input_ids, attention_mask=bias, **types).logits


def export(name: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)
    example = tokenizer(["a", "a longer text"], padding=True, return_token_type_ids=True, return_tensors="pt")
    names = ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        _Classifier(name).eval(),
        tuple(example[name] for name in names),
        folder / "model.onnx",
        input_names=names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        dynamo=False,
    )


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))

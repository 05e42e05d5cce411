"""Rotary position embeddings, with the scalings that stretch a model's context by a fixed factor."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino.opset15 as op

from ovbatch_worker.models.architectures.layers import Node, integers, real
from ovbatch_worker.models.architectures.weights import Array, Unsupported


class Rotary:
    def __init__(self, positions: Node, head_size: int, settings: Mapping[str, Any]) -> None:
        self._half = head_size // 2
        speeds = real(np.tile(frequencies(head_size, settings), 2))
        angles = op.multiply(op.unsqueeze(op.convert(positions, "f32"), integers(-1)), speeds)
        self._cos = op.unsqueeze(op.cos(angles), integers(1))
        self._sin = op.unsqueeze(op.sin(angles), integers(1))

    def turn(self, x: Node) -> Node:
        """Turns each head of [batch, heads, length, head size] by its token's position."""
        step, axis = integers(1), integers(3)
        first = op.slice(x, integers(0), integers(self._half), step, axis)
        second = op.slice(x, integers(self._half), integers(np.iinfo(np.int64).max), step, axis)
        quarter_turn = op.concat([op.multiply(second, real(-1)), first], -1)
        return op.add(op.multiply(x, self._cos), op.multiply(quarter_turn, self._sin))


def frequencies(head_size: int, settings: Mapping[str, Any]) -> Array:
    """Radians per position, rounded step by step as transformers does: long prompts magnify the last bit."""
    if settings.get("partial_rotary_factor", 1) != 1:
        raise Unsupported("RoPE on a part of each head")
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    plain: Array = 1 / (float(settings["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    match settings["rope_type"]:
        case "default":
            return plain
        case "linear":
            return plain / float(settings["factor"])
        case "llama3":
            # Slow waves are stretched, fast ones are left alone, and those between are blended.
            turns = settings["original_max_position_embeddings"] / (2 * math.pi / plain)
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            blended: Array = (1 - kept) * plain / settings["factor"] + kept * plain
            return blended
        case other:
            raise Unsupported(f"RoPE of type {other}")

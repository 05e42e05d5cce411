"""Rotary position embeddings (RoPE), with the scalings that stretch a model's context by a fixed factor."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.layers import Config, Node, integers, real
from ovbatch_worker.models.architectures.weights import Array, Unsupported


class RotaryEmbedding:
    def __init__(
        self,
        config: Config,
        positions: Node,
        head_size: int,
        *,
        layer_type: str | None = None,
        may_be_partial: bool = False,
        may_be_longrope: bool = False,
    ) -> None:
        """`longrope` gets only its short factors, so texts must end at `original_max_position_embeddings`."""
        settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        self._size = int(head_size * settings.get("partial_rotary_factor", 1))
        self._is_partial = self._size != head_size
        if self._size % 2 or (self._is_partial and not may_be_partial):
            raise Unsupported("RoPE on a part of each head")
        if settings["rope_type"] == "longrope" and not may_be_longrope:
            raise Unsupported("RoPE of type longrope")
        frequencies, amplitude = _frequencies(config, settings, self._size)
        angles = op.multiply(op.unsqueeze(op.convert(positions, "f32"), integers(-1)), real(np.tile(frequencies, 2)))
        waves = [op.cos(angles), op.sin(angles)]
        if amplitude != 1:
            waves = [op.multiply(wave, real(amplitude)) for wave in waves]
        self._cos, self._sin = (op.unsqueeze(wave, integers(1)) for wave in waves)

    def apply(self, x: Node) -> Node:
        """Rotates each head of [batch, heads, length, head size] by its token's position."""
        if not self._is_partial:
            return self._rotate(x)
        rotated = self._rotate(layers.sliced(x, 0, self._size, axis=3))
        return op.concat([rotated, layers.sliced(x, self._size, axis=3)], -1)

    def _rotate(self, x: Node) -> Node:
        first, second = layers.sliced(x, 0, self._size // 2, axis=3), layers.sliced(x, self._size // 2, axis=3)
        rotated_half = op.concat([op.multiply(second, real(-1)), first], -1)
        return op.add(op.multiply(x, self._cos), op.multiply(rotated_half, self._sin))


def _frequencies(config: Config, settings: Mapping[str, Any], size: int) -> tuple[Array, float]:
    """Radians per position, and the factor on each cosine and sine.

    They are rounded step by step as transformers does: long prompts magnify the last bit.
    """
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods: Array = (float(settings["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    plain = 1 / periods
    trained_length = settings.get("original_max_position_embeddings", config.max_position_embeddings)
    factor = float(settings.get("factor") or config.max_position_embeddings / trained_length)
    match settings["rope_type"]:
        case "default":
            return plain, 1
        case "linear":
            return plain / factor, 1
        case "llama3":
            # Low frequencies are scaled, high ones are left alone, and those between are blended.
            turns = trained_length / (2 * math.pi / plain)
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            return (1 - kept) * plain / factor + kept * plain, 1
        case "yarn":
            kept = _yarn_blend(settings, size, rounds=config.rope_parameters.get("truncate", True))
            return 1 / (factor * periods) * (1 - kept) + plain * kept, _yarn_amplitude(settings, factor)
        case "longrope":
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained_length))
            return 1 / (np.float32(settings["short_factor"]) * periods), settings.get("attention_factor") or usual
        case other:
            raise Unsupported(f"RoPE of type {other}")


def _yarn_blend(settings: Mapping[str, Any], size: int, *, rounds: bool) -> Array:
    """1 for a frequency that turns `beta_fast` times in the trained context, falling to 0 at `beta_slow` times."""
    most_turns = settings["original_max_position_embeddings"] / (2 * math.pi)
    first, last = (
        size / 2 * math.log(most_turns / turns, settings["rope_theta"])
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if rounds:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    ramp: Array = np.clip((np.arange(size // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    return 1 - ramp


def _yarn_amplitude(settings: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    usual = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return float(settings.get("attention_factor") or usual)

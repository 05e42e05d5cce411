"""The backend's `model_args`: those of the `hf` backend that apply here, and ovbatch's own."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ovbatch.connections.base import WorkerOptions
from ovbatch.harness.model_info import TokenizerOptions
from ovbatch_core.constants import Precision
from ovbatch_core.errors import UsageError
from ovbatch_worker.engines.device import Device

# The harness hands these to every backend, or they tune only how `hf` reaches the same answer.
_IGNORED = {"batch_size", "max_batch_size", "logits_cache", "parallelize", "use_fast_tokenizer"}
_ADVICE = {
    "dtype": "choose the arithmetic with precision=exact, auto, half, int8 or int4",
    "peft": "name the adapter as the model, and its base is found",
}


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    pretrained: str
    revision: str | None = None
    precision: Precision = "exact"
    dtype: Literal["auto", "float32", "float"] = "auto"
    device: str = "CPU"
    threads: int | None = Field(None, ge=1)
    cache_gb: float | None = Field(None, gt=0)
    tokenizer: str | None = None
    trust_remote_code: bool = False
    max_length: int | None = Field(None, ge=1)
    add_bos_token: bool | None = None
    prefix_token_id: int | None = Field(None, ge=0)
    seed: int | None = 1234
    chat_template_args: dict[str, Any] = {}
    enable_thinking: bool | None = None
    think_end_token: int | str | None = None

    @property
    def model(self) -> str:
        """The name that jobs use."""
        return self.pretrained if self.revision in (None, "main") else f"{self.pretrained}@{self.revision}"

    @property
    def tokenizer_options(self) -> TokenizerOptions:
        return TokenizerOptions(self.tokenizer, self.add_bos_token, self.trust_remote_code)

    @property
    def worker_options(self) -> WorkerOptions:
        # cuda:0 is the harness's default.
        name = "CPU" if self.device.startswith("cuda") else self.device.upper()
        return WorkerOptions(Device(name, self.threads, self.cache_gb), trust_remote_code=self.trust_remote_code)

    @property
    def template_arguments(self) -> dict[str, Any]:
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return self.chat_template_args | thinking


def read_arguments(given: dict[str, Any]) -> Arguments:
    try:
        arguments = Arguments.model_validate({name: given[name] for name in given if name not in _IGNORED})
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] == "missing":
            raise UsageError("no model is named; pass pretrained=MODEL") from None
        known = f"the backend takes {', '.join(Arguments.model_fields)}"
        advice = _ADVICE.get(name, known if fault["type"] == "extra_forbidden" else fault["msg"].lower())
        raise UsageError(f"the model argument {name}={given[name]!r} is not supported; {advice}") from None
    if arguments.enable_thinking and arguments.think_end_token is None:
        raise UsageError("enable_thinking=True needs think_end_token, such as </think>, to find the answer")
    return arguments

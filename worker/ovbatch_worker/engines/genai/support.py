"""Which tasks the pipeline runs correctly."""

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.models.prepared import PreparedModel


def suits_pipeline(task: LanguageTask) -> bool:
    """Whether the task is plain generation, which is all that the pipeline gets right.

    Its echo is wrong in a mixed batch, it has no top logprobs and no logit bias, and its penalties push the wrong way.
    Its grammars get numeric bounds and accented keys wrong, and silently skip other keywords.
    """
    return task.sampling is not None and not (task.sampling.needs_logits or task.score_from or task.grammar)


def check_supported(model: PreparedModel, task: LanguageTask) -> None:
    """A hybrid has only the pipeline, because the prefix cache cannot resume a recurrent state at any token."""
    if model.state_values and not suits_pipeline(task):
        raise RowError(
            ErrorCode.UNSUPPORTED_BY_MODEL,
            f"the model, a {model.architecture}, has recurrent state and only generates plain text; scores, labels, "
            "logprobs, JSON schemas, strict or required tools, logit_bias and presence or frequency penalties need a "
            "model without it",
        )

"""Runs the harness's own command line on our backend, and turns its exceptions into one line each."""

import argparse
import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lm_eval._cli.run import Run
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.utils import setup_logging, simple_parse_args_string

from ovbatch.harness import lm
from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.scratch import check_writable

_TORCH_SEED = 2  # its place in --seed; it is the one that `hf` samples by


def run_harness(model_args: dict[str, Any], arguments: Sequence[str]) -> None:
    """`model_args` come from ovbatch's own flags, and outrank those among the harness's `arguments`."""
    setup_logging()
    if hasattr(os, "register_at_fork"):
        # The harness ends its pool of processes by SIGTERM, on which our own handler would print a traceback.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with _one_line_errors(), ExitStack() as backends:
        options = _options(model_args, arguments)
        backends.callback(lm.exit_stack.reset, lm.exit_stack.set(backends))
        options.func(options)


def _options(own_args: dict[str, Any], arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ovbatch eval", usage="ovbatch eval --model M --tasks T [OPTIONS]")
    Run.create(parser.add_subparsers(dest="command"))
    options = parser.parse_args(["run", *arguments])
    if options.model:
        raise UsageError("-M picks the harness's backend, which is ovbatch here; name the model with --model")
    in_file = EvaluatorConfig.load_yaml_config(options.config) if options.config else {}
    if not (options.tasks or in_file.get("tasks")):
        raise UsageError("no task is named; pass --tasks, with names that `lm-eval ls tasks` shows")
    _check_writable(options.output_path or in_file.get("output_path"))

    given = options.model_args or in_file.get("model_args") or {}
    model_args = (simple_parse_args_string(given) if isinstance(given, str) else given) | own_args
    seeds = options.seed or in_file.get("seed")
    if seeds is not None:
        model_args.setdefault("seed", seeds[min(_TORCH_SEED, len(seeds) - 1)] if isinstance(seeds, list) else seeds)
    # The harness adds these to the model's arguments itself, and fails on one that is there twice.
    options.device = model_args.pop("device", in_file.get("device", "CPU"))
    for name in ("batch_size", "max_batch_size"):
        model_args.pop(name, None)
    options.model, options.model_args = lm.NAME, model_args
    return options


def _check_writable(output_path: str | None) -> None:
    """The harness finds out only after the work, and then merely logs it."""
    if output_path:
        path = Path(output_path)
        folder = path.parent if path.suffix == ".json" else path
        try:
            check_writable(folder)
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}; name another --output_path") from None


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except OvbatchError:
        raise
    except Exception as error:
        # Tasks are programs, and fail in any way that Python can.
        logging.getLogger("lm_eval").debug("The harness failed.", exc_info=True)
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            raise UsageError(f"a task or metric needs the module {package}; install it with pip") from None
        if str(error).startswith("Tasks not found"):
            raise UsageError(f"{error}; give a name that `lm-eval ls tasks` shows, or a task's YAML file") from None
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        kind = UsageError if isinstance(error, ValueError | FileNotFoundError) else OvbatchError
        raise kind(f"the harness stopped ({cause}); LMEVAL_LOG_LEVEL=DEBUG shows where") from None

"""`rwkv7 tune`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rwkv7.cli.flags import EncodingFlag
from rwkv7.cli.progress import TuneProgress
from rwkv7.cli.terminal import notice
from rwkv7.options.datasets import ColumnNames, TuneOptions
from rwkv7.options.engine import EngineOptions

if TYPE_CHECKING:
    from rwkv7.tuning.trainer import LossHistory, Trainer


def tune(
    data: Annotated[
        Path,
        Argument(metavar="DATA", help="Conversations, questions with answers, or texts: JSON, CSV, TSV or plain text."),
    ],
    output: Annotated[
        Path,
        Option("--output", metavar="FILE", help="Where the state goes, such as NAME.pth. NAME.loss.svg gets a plot."),
    ],
    options: TuneOptions,
    columns: ColumnNames,
    engine: Annotated[EngineOptions, "model", "template", "tokenizer", "device", "dtype"],
    encoding: EncodingFlag = None,
) -> None:
    """Train a starting state on examples, for --state."""
    from rwkv7.cli.datafiles.examples import read_examples

    examples = read_examples(data, encoding, columns)  # before the slow import of torch

    from rwkv7.tuning.prepare import open_trainer

    with open_trainer(examples, output, engine, options) as (trainer, holds_out):
        checked = "held-out examples" if holds_out else "training examples"
        try:
            _train(trainer, holds_out)
        finally:
            _report(trainer.history, output, checked)


def _train(trainer: "Trainer", holds_out: bool) -> None:
    try:
        with TuneProgress(trainer.steps) as progress:
            for history in trainer.run():
                checked = next(reversed(history.checks.values())) if holds_out else None
                progress.update(len(history.losses), history.losses[-1], checked)
    except KeyboardInterrupt:
        taken = len(trainer.history.losses)
        if taken:
            notice(f"Stopped after {taken:,} of {trainer.steps:,} steps. Checking the last state; Ctrl-C skips that.")
            with suppress(KeyboardInterrupt):
                trainer.check()
        raise


def _report(history: "LossHistory", output: Path, checked: str) -> None:
    from rwkv7.tuning.plot import plot_losses

    if history.best is None:
        notice(f"Nothing was written to {output}.")
        return
    steps, tokens, seconds = len(history.losses), history.tokens, history.seconds
    notice(f"[{steps:,} steps, {tokens:,} tokens in {seconds:,.1f} s, {tokens / seconds:,.0f} tokens/s]")
    before, after = history.checks[0], history.checks[history.best]
    notice(f"Loss on the {checked}: {before:.3f} without a state, {after:.3f} after step {history.best:,}.")
    notice(f"{output} holds that state.")
    if after >= before:
        notice("Warning: that is no gain. Try a lower --learning-rate, or more examples.")
    plot = output.with_suffix(".loss.svg")
    plot.write_text(plot_losses(history, checked), encoding="utf-8")
    notice(f"{plot} shows the loss by step.")

"""`rwkv7 tune`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from rwkv7.cli import options
from rwkv7.cli.progress import TuneProgress
from rwkv7.cli.terminal import notice
from rwkv7.engine.options import EngineOptions

if TYPE_CHECKING:
    from rwkv7.tuning.trainer import History, Trainer


def tune(
    data: Annotated[
        Path,
        Argument(metavar="DATA", help="Conversations, questions with answers, or texts: JSON, CSV, TSV or plain text."),
    ],
    output: Annotated[
        Path,
        Option("--output", metavar="FILE", help="Where the state goes, such as NAME.pth. NAME.loss.svg gets a plot."),
    ],
    steps: Annotated[
        int | None,
        Option("--steps", metavar="N", min=1, help="By default three passes over the data, and at least 40."),
    ] = None,
    learning_rate: Annotated[
        float,
        Option("--learning-rate", metavar="RATE", help="The largest step, as a share of a typical state's size."),
    ] = 0.3,
    batch_tokens: Annotated[
        int | None,
        Option("--batch-tokens", metavar="N", min=1, help="Tokens a step: by default 4096 on a GPU and 512 on a CPU."),
    ] = None,
    held_out: Annotated[
        int | None,
        Option(
            "--held-out",
            metavar="N",
            min=0,
            help="Examples that choose the best state and are not learnt from. By default a tenth, up to 100.",
        ),
    ] = None,
    seed: Annotated[int, Option("--seed", metavar="N", help="Decides the order, and what is held out.")] = 0,
    encoding: options.EncodingOption = None,
    question_column: options.QuestionColumnOption = None,
    answer_column: Annotated[
        str | None, Option("--answer-column", metavar="NAME", help="The column or field with the reply to learn.")
    ] = None,
    thought_column: Annotated[
        str | None, Option("--thought-column", metavar="NAME", help="The column or field with the thought before it.")
    ] = None,
    system_column: options.SystemColumnOption = None,
    text_column: options.TextColumnOption = None,
    model: options.ModelOption = None,
    template: options.TemplateOption = None,
    tokenizer: options.TokenizerOption = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = None,
) -> None:
    """Train a starting state on examples, for serve's --state."""
    if not 0 < learning_rate < math.inf:
        raise BadParameter("it must be more than 0", param_hint="--learning-rate")
    from rwkv7.cli.layouts import Columns
    from rwkv7.cli.tune_input import read_examples

    columns = Columns(question_column, answer_column, system_column, thought_column, text_column)
    examples = read_examples(data, encoding, columns)  # before the slow import of torch

    from rwkv7.tuning.prepare import TuneOptions, open_trainer

    model_options = EngineOptions(model=model, tokenizer=tokenizer, device=device, dtype=dtype)
    tune_options = TuneOptions(
        template=template,
        steps=steps,
        learning_rate=learning_rate,
        batch_tokens=batch_tokens,
        held_out=held_out,
        seed=seed,
    )
    with open_trainer(examples, output, model_options, tune_options) as (trainer, holds_out):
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


def _report(history: "History", output: Path, checked: str) -> None:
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

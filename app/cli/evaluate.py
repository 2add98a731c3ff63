"""`rwkv7 eval`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rwkv7.cli.datafiles.text import read_text
from rwkv7.cli.flags import MODEL, EncodingFlag, JsonFlag, StateFlag, with_states
from rwkv7.cli.progress import reading_bar
from rwkv7.cli.transcript import count
from rwkv7.errors import RequestError
from rwkv7.options.engine import EngineOptions


def evaluate(
    file: Annotated[Path, Argument(help="A text file of any length.")],
    max_tokens: Annotated[
        int | None, Option("--max-tokens", metavar="N", min=1, help="Read only this much of the text.")
    ] = None,
    as_json: JsonFlag = False,
    encoding: EncodingFlag = None,
    state: StateFlag = None,
    *,
    engine: Annotated[EngineOptions, *MODEL, "allow_state_mismatch"],
) -> None:
    """Measure a text's perplexity. With --quantize, compare that mode with the unquantized model."""
    text = read_text(file, encoding)
    if not text:
        raise RequestError(f"{file} is empty.")
    from rwkv7.bench.quality import Evaluation

    evaluation = Evaluation(with_states(engine, [state] if state else []), text, max_tokens)
    with reading_bar(evaluation.progress):
        figures = evaluation.run()
    print(json.dumps(figures, indent=2) if as_json else _table(figures))


def _table(figures: dict[str, float]) -> str:
    rows = {"Text": f"{count(int(figures['tokens']), 'token')}, {count(int(figures['bytes']), 'byte')}"}
    for label, name in (("Perplexity", "perplexity"), ("Bits per byte", "bits_per_byte")):
        rows[label] = f"{figures[name]:,.4f}"
        if exact := figures.get(f"unquantized_{name}"):
            rows[label] += f", against {exact:,.4f} unquantized ({figures[name] / exact - 1:+.2%})"
    if "kl_divergence" in figures:
        rows["KL divergence"] = f"{figures['kl_divergence']:.2g} nats a token"
        rows["Top-1 agreement"] = f"{figures['top_1_agreement']:.2%}"
    return "\n".join(f"{label:<17}{value}" for label, value in rows.items())

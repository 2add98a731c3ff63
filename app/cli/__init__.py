"""The command line. Commands import the engine and the server only when they run, which keeps `--help` quick."""

import contextlib
import sys
from typing import Annotated

import typer

import rwkv7
from rwkv7.cli.bench import bench
from rwkv7.cli.chat import chat
from rwkv7.cli.doctor import doctor
from rwkv7.cli.evaluate import evaluate
from rwkv7.cli.flags import with_flags
from rwkv7.cli.generate import generate
from rwkv7.cli.models import models
from rwkv7.cli.serve import serve
from rwkv7.cli.sessions import sessions
from rwkv7.cli.terminal import notice, set_up_terminal
from rwkv7.cli.tune import tune
from rwkv7.errors import EngineError, RequestError
from rwkv7.server.address import AddressError
from rwkv7.weights.errors import LoadError

app = typer.Typer(
    help="Run RWKV-7 language models. Start with: rwkv7 chat --model demo",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("generate")(with_flags(generate))
app.command("chat")(with_flags(chat))
app.command("serve")(with_flags(serve))
app.command("bench")(with_flags(bench))
app.command("tune")(with_flags(tune))
app.command("eval")(with_flags(evaluate))
app.command("doctor")(with_flags(doctor))
app.add_typer(models, name="models")
app.add_typer(sessions, name="sessions")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"rwkv7 {rwkv7.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    set_up_terminal()
    try:
        app(prog_name="rwkv7")
    except (LoadError, RequestError, EngineError, AddressError) as error:
        notice(f"Error: {error}")
        sys.exit(1)
    except OSError as error:  # such as a full disk under standard output
        notice(f"Error: {error.strerror or error}" + (f": {error.filename}" if error.filename else "."))
        with contextlib.suppress(OSError):
            sys.stdout.close()  # or Python would try to flush it again, and report that too
        sys.exit(1)

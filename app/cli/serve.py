"""`rwkv7 serve`."""

import signal
import sys
from contextlib import closing
from typing import Annotated

from typer import Option

from rwkv7.cli import options
from rwkv7.engine.options import EngineOptions
from rwkv7.server.address import bind


def serve(
    host: Annotated[
        str, Option("--host", envvar="RWKV7_HOST", metavar="HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", envvar="RWKV7_PORT", metavar="PORT", min=0, max=65535, help="0 picks a free port.")
    ] = 8000,
    served_name: Annotated[
        str | None,
        Option("--served-name", envvar="RWKV7_SERVED_NAME", metavar="NAME", help="The model's name in the API."),
    ] = None,
    max_batch: options.MaxBatchOption = None,
    model: options.ModelOption = None,
    template: options.TemplateOption = None,
    tokenizer: options.TokenizerOption = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = None,
    state_dtype: options.StateDtypeOption = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    # uvicorn handles SIGTERM while it serves, and passes it on to this handler when it has finished.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    engine_options = EngineOptions(
        model=model, tokenizer=tokenizer, device=device, dtype=dtype, state_dtype=state_dtype, max_batch=max_batch
    )
    with bind(host, port) as listener:
        from rwkv7.server.run import run
        from rwkv7.sessions.service import Service

        # In a process of its own, the engine never waits for the web server's interpreter lock.
        with closing(Service.load(engine_options, template, isolated=True)) as service:
            run(service, served_name or service.engine.name, listener)

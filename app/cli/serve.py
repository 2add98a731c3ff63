"""`rwkv7 serve`."""

import signal
import sys
from contextlib import closing
from typing import Annotated

from typer import BadParameter, Option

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
    states: Annotated[
        list[str] | None,
        Option("--state", envvar="RWKV7_STATE", metavar="NAME=FILE", help="A tuned starting state. Repeatable."),
    ] = None,
    data_dir: options.DataDirOption = None,
    session_store: options.SessionStoreOption = None,
    state_store: options.StateStoreOption = None,
    max_sessions: Annotated[
        int,
        Option(
            "--max-sessions", envvar="RWKV7_MAX_SESSIONS", metavar="N", min=1, help="The most sessions of one owner."
        ),
    ] = 10_000_000,
    session_ttl: Annotated[
        float | None,
        Option(
            "--session-ttl",
            envvar="RWKV7_SESSION_TTL",
            metavar="TIME",
            parser=options.parse_duration,
            help="Erase any session in the data folder that has not changed for this long, such as 30d.",
        ),
    ] = None,
    prefix_cache: Annotated[
        bool,
        Option(
            "--prefix-cache/--no-prefix-cache",
            envvar="RWKV7_PREFIX_CACHE",
            help="Resume requests without a session from states that earlier ones left.",
        ),
    ] = True,
    device_cache: options.DeviceCacheOption = None,
    host_cache: options.HostCacheOption = None,
    disk_cache: options.DiskCacheOption = None,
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
        model=model,
        tokenizer=tokenizer,
        device=device,
        dtype=dtype,
        state_dtype=state_dtype,
        max_batch=max_batch,
        states=options.named_states(states),
        device_cache=device_cache,
        host_cache=host_cache,
        disk_cache=disk_cache,
    )
    if served_name in dict(engine_options.states):
        raise BadParameter(f"{served_name!r} is the model's name", param_hint="--state")
    with bind(host, port) as listener:
        from rwkv7.server.run import run
        from rwkv7.sessions.catalog import check_store
        from rwkv7.sessions.options import SessionOptions, data_folder
        from rwkv7.sessions.service import Service

        sessions = SessionOptions(
            data_dir=data_folder(data_dir),
            session_store=session_store,
            state_store=state_store,
            max_sessions=max_sessions,
            prefix_cache=prefix_cache,
            ttl=session_ttl,
        )
        check_store(sessions)
        # In a process of its own, the engine never waits for the web server's interpreter lock.
        with closing(Service.load(engine_options, template, sessions, isolated=True)) as service:
            run(service, served_name or service.engine.name, listener)

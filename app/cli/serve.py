"""`rwkv7 serve`."""

import signal
import sys
from dataclasses import replace

from typer import BadParameter

from rwkv7.options.engine import EngineOptions
from rwkv7.options.server import ServerOptions, StartOptions
from rwkv7.options.sessions import SessionOptions
from rwkv7.server.address import bind
from rwkv7.server.keys import BadKeys, Keys, own_owner, read_owners


def serve(start: StartOptions, engine: EngineOptions, sessions: SessionOptions, settings: ServerOptions) -> None:
    """Serve a model over OpenAI's HTTP API. The sampling options are the defaults of its requests."""
    # uvicorn handles SIGTERM while it serves, and passes it on to this handler when it has finished.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    names = start.served_names
    settings = replace(settings, more_names=names[1:], keys=_read_keys(start))
    for name, _ in engine.states:
        if name in names:
            raise BadParameter(f"{name!r} is the model's name", param_hint="--state")
    with bind(start.host, start.port) as listener:
        from rwkv7.server.run import run
        from rwkv7.service.service import Service
        from rwkv7.sessions.stores import check_store

        check_store(sessions)
        # In a process of its own, the engine never waits for the web server's interpreter lock.
        service = Service.load(engine, sessions, isolated=True)
        service.engine.stall_seconds = start.stall_timeout
        info = service.engine.info
        settings = replace(settings, limits=settings.limits.for_model(info.shape.context_length, info.ring_bytes))
        run(service, names[0] if names else service.engine.name, listener, settings)


def _read_keys(start: StartOptions) -> Keys:
    flag = "--api-key"
    try:
        owned = list(map(own_owner, start.api_key))
        flag = "--api-keys"
        return Keys([*owned, *(read_owners(start.api_keys) if start.api_keys else ())])
    except BadKeys as error:
        raise BadParameter(str(error), param_hint=flag) from None

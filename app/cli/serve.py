"""`rwkv7 serve`."""

import signal
import sys

from typer import BadParameter

from rwkv7.cli import options
from rwkv7.cli import serve_options as own
from rwkv7.engine.options import EngineOptions
from rwkv7.server.address import bind
from rwkv7.server.settings import Limits, Settings


def serve(
    host: own.Host = "127.0.0.1",
    port: own.Port = own.PORT,
    served_names: own.ServedNames = None,
    api_key: own.ApiKey = None,
    api_keys: own.ApiKeys = None,
    origins: own.Origins = None,
    hosts: own.Hosts = None,
    max_batch: options.MaxBatchOption = None,
    states: own.States = None,
    allow_state_mismatch: options.AllowStateMismatchOption = False,
    data_dir: options.DataDirOption = None,
    session_store: options.SessionStoreOption = None,
    allow_lossy_store: options.AllowLossyStoreOption = False,
    state_store: options.StateStoreOption = None,
    session_ttl: own.SessionTtl = None,
    prefix_cache: own.PrefixCache = True,
    device_cache: options.DeviceCacheOption = None,
    host_cache: options.HostCacheOption = None,
    disk_cache: options.DiskCacheOption = None,
    model: options.ModelOption = None,
    template: options.TemplateOption = None,
    tokenizer: options.TokenizerOption = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = None,
    state_dtype: options.StateDtypeOption = None,
    quantize: options.QuantizeOption = None,
    max_body: own.MaxBody = Limits.max_body,
    max_import: own.MaxImport = Limits.max_import,
    max_schema: own.MaxSchema = Limits.max_schema,
    max_headers: own.MaxHeaders = Limits.max_headers,
    max_nesting: own.MaxNesting = Limits.max_nesting,
    max_prompt_tokens: own.MaxPromptTokens = Limits.max_prompt_tokens,
    max_request_tokens: own.MaxRequestTokens = Limits.max_request_tokens,
    max_n: own.MaxN = Limits.max_n,
    max_stops: own.MaxStops = Limits.max_stops,
    max_sessions: own.MaxSessions = 10_000_000,
    max_pending: own.MaxPending = Limits.max_pending,
    max_pending_tokens: own.MaxPendingTokens = Limits.max_pending_tokens,
    max_pending_bytes: own.MaxPendingBytes = Limits.max_pending_bytes,
    max_results: own.MaxResults = Limits.max_results,
    client_timeout: own.ClientTimeout = Settings.client_timeout,
    stall_timeout: own.StallTimeout = 60,
    shutdown_grace: own.ShutdownGrace = Settings.shutdown_grace,
    request_log: own.RequestLog = True,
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
        quantize=quantize,
        max_batch=max_batch,
        states=options.named_states(states),
        allow_state_mismatch=allow_state_mismatch,
        device_cache=device_cache,
        host_cache=host_cache,
        disk_cache=disk_cache,
    )
    limits = Limits(
        max_body=max_body,
        max_import=max_import,
        max_schema=max_schema,
        max_headers=max_headers,
        max_nesting=max_nesting,
        max_prompt_tokens=max_prompt_tokens,
        max_request_tokens=max_request_tokens,
        max_n=max_n,
        max_stops=max_stops,
        max_pending=max_pending,
        max_pending_tokens=max_pending_tokens,
        max_pending_bytes=max_pending_bytes,
        max_results=max_results,
    )
    names = served_names or []
    settings = Settings(
        more_names=tuple(names[1:]),
        keys=own.read_keys(api_key, api_keys),
        origins=tuple(origins or ()),
        hosts=tuple(hosts or ()),
        limits=limits,
        client_timeout=client_timeout,
        shutdown_grace=shutdown_grace,
        request_log=request_log,
    )
    for name, _ in engine_options.states:
        if name in names:
            raise BadParameter(f"{name!r} is the model's name", param_hint="--state")
    with bind(host, port) as listener:
        from rwkv7.server.run import run
        from rwkv7.service.service import Service
        from rwkv7.sessions.options import SessionOptions, data_folder
        from rwkv7.sessions.stores import check_store

        sessions = SessionOptions(
            data_dir=data_folder(data_dir),
            session_store=session_store,
            allow_lossy_store=allow_lossy_store,
            state_store=state_store,
            max_sessions=max_sessions,
            prefix_cache=prefix_cache,
            ttl=session_ttl,
        )
        check_store(sessions)
        # In a process of its own, the engine never waits for the web server's interpreter lock.
        service = Service.load(engine_options, template, sessions, isolated=True)
        service.engine.stall_seconds = stall_timeout
        run(service, names[0] if names else service.engine.name, listener, settings)

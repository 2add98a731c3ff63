"""Putting the application together: its routers, what their requests share, and the middleware."""

from fastapi import FastAPI
from starlette.routing import Route

from rwkv7 import web
from rwkv7.options.server import ServerOptions
from rwkv7.server.auth import Authenticator
from rwkv7.server.limits.admission import AdmissionControl
from rwkv7.server.limits.bodies import BodyReader
from rwkv7.server.metrics import Metrics
from rwkv7.server.middleware import Middleware
from rwkv7.server.models import ModelNames
from rwkv7.server.request_log import RequestLog
from rwkv7.server.routes import (
    docs,
    generation,
    models,
    monitoring,
    score,
    sessions,
    states,
    stored_responses,
    tokenizer,
)
from rwkv7.server.routes.base import AppState
from rwkv7.service.service import Service

_KEYED_ROUTERS = (
    generation.router,
    score.router,
    sessions.router,
    stored_responses.router,
    states.router,
    models.router,
    tokenizer.router,
)
# These hold nothing of any owner's, and probes, scrapers and a browser's address bar send no key.
_OPEN_ROUTERS = (monitoring.router, docs.router, web.router)
_DEFAULTS = ServerOptions()


def create_app(
    service: Service, served_name: str, settings: ServerOptions = _DEFAULTS, log: RequestLog | None = None
) -> FastAPI:
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    for router in (*_KEYED_ROUTERS, *_OPEN_ROUTERS):
        app.routes.extend(router.routes)  # `include_router` would add a level of matching to each request

    open_routes = [route for router in _OPEN_ROUTERS for route in router.routes if isinstance(route, Route)]
    auth = Authenticator(settings.keys, settings.hosts, [route.path_regex for route in open_routes])
    metrics = Metrics(service.engine)
    app.state.shared = AppState(
        service=service,
        settings=settings,
        models=ModelNames([served_name, *settings.more_names], service),
        auth=auth,
        body_reader=BodyReader(settings.limits.max_pending_bytes),
        admission=AdmissionControl(settings.limits, settings.keep_alive),
        metrics=metrics,
    )
    # In place of FastAPI's own five layers, which every request would pay for.
    app.middleware_stack = Middleware(app.router, auth, settings.origins, metrics, log)
    return app

"""The ASGI application."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from puna.api.anthropic import routes as anthropic
from puna.api.http.admission import Admission
from puna.api.http.guards import Guards
from puna.api.http.refusals import note_refusal
from puna.api.http.responses import OpenReplies, error_body, error_response, json_response
from puna.api.ollama import generate, models
from puna.api.openai import models as openai_models
from puna.api.openai import routes as openai
from puna.api.routes import (
    activity,
    embeddings,
    evaluate,
    infill,
    openapi,
    prompt_cache,
    rerank,
    status,
    tokenize,
)
from puna.service import Service

ROUTES = (
    generate, openai, anthropic, embeddings,  # The busiest come first, as matching is in order.
    models, openai_models, tokenize, prompt_cache, evaluate, status, openapi,
    infill, rerank, activity,
)  # fmt: skip


def create_app(service: Service, replies: OpenReplies) -> ASGIApp:
    # FastAPI's own spec would have no bodies, and its pages load scripts from the internet.
    app = FastAPI(title="Puna", openapi_url=None)
    app.state.service = service
    app.state.replies = replies
    for module in ROUTES:  # `include_router` would search each module's routes twice.
        app.router.routes += module.router.routes
    app.add_exception_handler(HTTPException, _routing_error)
    app.add_middleware(_ErrorResponses)
    return Guards(Admission(app), service.settings)


async def _routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    note_refusal(f"there is no such route ({error.detail.lower()})")
    message = f"{request.method} {path}: {error.detail.lower()}"
    return json_response(
        error_body(path, error.status_code, message), error.status_code, error.headers
    )


class _ErrorResponses:
    """Starlette's handler would re-raise, and uvicorn would log text that may be private."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            await error_response(scope["path"], error)(scope, receive, send)

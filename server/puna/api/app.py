"""The ASGI application."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from puna.api import cache, embeddings, measuring, metrics, openapi, rerank, status, tokens
from puna.api.anthropic import routes as anthropic
from puna.api.faults import error_body
from puna.api.guards import Guards
from puna.api.ollama import creation, generation, models, transfers
from puna.api.openai import routes as openai
from puna.api.responses import OpenReplies, error_response, json_response
from puna.errors import PunaError
from puna.service import Service

ROUTES = (
    *(generation, openai, anthropic, embeddings, rerank),
    *(models, creation, transfers, tokens, cache, measuring, status, metrics, openapi),
)


def create_app(service: Service, replies: OpenReplies) -> ASGIApp:
    # FastAPI's own spec would have no bodies, and its pages load scripts from the internet.
    app = FastAPI(title="Puna", openapi_url=None)
    app.state.service = service
    app.state.replies = replies
    for module in ROUTES:
        app.include_router(module.router)
    app.add_exception_handler(HTTPException, _routing_error)
    for kind in (PunaError, OSError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error)
    return Guards(app, service.settings)


async def _routing_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.url.path}: {error.detail.lower()}"
    body = error_body(request.url.path, error.status_code, message)
    return json_response(body, error.status_code, error.headers)


async def _error(request: Request, error: Exception) -> Response:
    return error_response(request.url.path, error)

"""The routes that move models to and from a registry."""

from fastapi import APIRouter, Request, Response

from puna.api.bodies import read_body, service_of
from puna.api.ollama.wire import Named
from puna.api.responses import Lines, progress_lines

router = APIRouter()


class PullBody(Named):
    stream: bool = True


@router.post("/api/pull")
async def pull(request: Request) -> Response:
    body = await read_body(request, PullBody)
    return Lines(progress_lines(service_of(request).puller.pull(body.model)), stream=body.stream)

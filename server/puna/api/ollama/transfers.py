"""The routes that move models to and from a registry."""

from fastapi import Request, Response

from puna.api.bodies import read_body, service_of
from puna.api.ollama.wire import NamedBody
from puna.api.responses import StreamResponse, progress_lines
from puna.api.routing import new_router
from puna.service.pushing import push_model

router = new_router()


class TransferBody(NamedBody):
    insecure: bool = False
    stream: bool = True


@router.post("/api/pull")
async def pull(request: Request) -> Response:
    body, service = await read_body(request, TransferBody), service_of(request)
    progress = service.puller.pull(body.model, insecure=body.insecure)
    return StreamResponse(
        progress_lines(service.retention.reviewing_after(progress)), stream=body.stream
    )


@router.post("/api/push")
async def push(request: Request) -> Response:
    body, service = await read_body(request, TransferBody), service_of(request)
    progress = push_model(service.store, service.settings, body.model, insecure=body.insecure)
    return StreamResponse(progress_lines(progress), stream=body.stream)

"""/openapi.json."""

import asyncio

from fastapi import Request, Response

from puna.api.responses import json_response
from puna.api.routing import new_router

router = new_router()


@router.get("/openapi.json")
async def spec(_: Request) -> Response:
    from puna.api.openapi.document import document  # few servers are ever asked

    return json_response(await asyncio.to_thread(document))

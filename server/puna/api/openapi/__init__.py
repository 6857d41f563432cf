"""/openapi.json."""

import asyncio

from fastapi import APIRouter, Response

from puna.api.responses import json_response

router = APIRouter()


@router.get("/openapi.json")
async def spec() -> Response:
    from puna.api.openapi.document import document  # few servers are ever asked

    return json_response(await asyncio.to_thread(document))

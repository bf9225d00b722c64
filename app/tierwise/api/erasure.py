"""The admin endpoint that deletes stored text."""

import asyncio

from fastapi import APIRouter, Request, Response

from tierwise.api.dependencies import ADMIN_ONLY, ServiceDependency
from tierwise.api.payloads import build_json_response, build_openapi_body, read_json
from tierwise.core.errors import RequestError, StoreUnavailableError, UsageError
from tierwise.service import erasure

router = APIRouter(tags=["operations"], dependencies=ADMIN_ONLY)


@router.post("/admin/erase", openapi_extra=build_openapi_body(erasure.ErasureRequest))
async def erase_text(request: Request, service: ServiceDependency) -> Response:
    """Delete the stored text of one end user, key or request. Totals remain."""
    body = await read_json(request, erasure.ErasureRequest)
    redis_url = service.options.config.redis
    try:
        result = await asyncio.to_thread(erasure.erase_text, service.database, redis_url, body)
    except (erasure.IncompleteErasureError, StoreUnavailableError) as error:
        raise RequestError(f"Incomplete: {error}.", status=503, code="erasure_incomplete") from None
    except UsageError as error:
        status = 404 if isinstance(error, erasure.UnknownSubjectError) else 400
        raise RequestError(f"Cannot erase: {error}.", status=status) from None
    return build_json_response(result)

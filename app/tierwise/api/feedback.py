"""The endpoint for a client's label of a response."""

import asyncio

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from tierwise.api.dependencies import ClientDependency, ServiceDependency
from tierwise.api.payloads import build_json_response, build_openapi_body, read_json
from tierwise.core.errors import RequestError
from tierwise.core.ids import is_id
from tierwise.store import feedback

router = APIRouter(tags=["clients"])

# A response reaches its client before its row is written, perhaps by another replica.
_RETRY_DELAYS_S = (0, 0.1, 0.2, 0.4, 0.8, 1.5)


class FeedbackRequest(Struct, forbid_unknown_fields=True):
    id: str
    correct: bool


@router.post("/v1/feedback", openapi_extra=build_openapi_body(FeedbackRequest))
async def submit_feedback(
    request: Request, client: ClientDependency, service: ServiceDependency
) -> Response:
    """Label a response as correct or not. `id` is its `x-tierwise-id`; the last label is kept."""
    submission = await read_json(request, FeedbackRequest)
    for delay_s in _RETRY_DELAYS_S if is_id(submission.id) else ():
        await asyncio.sleep(delay_s)
        ending = await asyncio.to_thread(
            feedback.record_feedback,
            service.database,
            submission.id,
            client.name,
            submission.correct,
        )
        if ending == "served":
            return build_json_response(submission)
        if ending:
            message = f"That request has no answer to label: it ended as {ending}."
            raise RequestError(message, status=409, code="not_answered", param="id")
    # Another key's request also gets 404, so that no key can probe another's traffic.
    raise RequestError(
        "This key made no request with that id. Use the answer's x-tierwise-id header.",
        status=404,
        code="request_not_found",
        param="id",
    )

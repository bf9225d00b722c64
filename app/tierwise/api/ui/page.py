"""Serves the dashboard's static files with security and cache headers."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.staticfiles import StaticFiles

router = APIRouter(prefix="/ui")

_STATIC_FILES = StaticFiles(directory=Path(__file__).with_name("static"))
# Trusted Types with no policy make the browser refuse to parse any string as markup.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@router.get("")
async def get_index(request: Request) -> Response:
    return await get_static_file("index.html", request)


@router.get("/")
def redirect_to_index() -> Response:
    """Redirect to `/ui`: the page's URLs are relative, to work under a reverse proxy's prefix."""
    return RedirectResponse("../ui")


@router.get("/static/{path:path}")
async def get_static_file(path: str, request: Request) -> Response:
    response = await _STATIC_FILES.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response

"""Normalizes a request's path, and maps Azure OpenAI's paths to those under `/v1`."""

import posixpath
import re

from msgspec.json import encode

# The ASGI scope key of the name in `/openai/deployments/{name}/`, which replaces the body's model.
DEPLOYMENT_KEY = "tierwise.deployment"

# A name that contains a slash is delimited by the path of an inference endpoint.
_DEPLOYMENT_PATH = re.compile(
    r"/openai/deployments/(?P<name>.+?)"
    r"(?P<path>/(?:chat/completions|completions|embeddings|responses|(?:audio|images)/\w+))"
)
_API_PATH = re.compile(r"(?:/openai/v1|/v1|/openai(?:/deployments/[^/]+)?)(?P<path>/.+)")
_MAX_PATH_LENGTH = 1024


def parse_api_path(decoded_path: str) -> tuple[str, str | None] | None:
    """Return the path below the API's prefix and Azure's deployment name, or None if it has none.

    `decoded_path` has no percent-encoding left, so an encoded slash or dot is treated as a literal.
    """
    if len(decoded_path) > _MAX_PATH_LENGTH:
        return None
    path = posixpath.normpath(decoded_path)
    path_match = _DEPLOYMENT_PATH.fullmatch(path) or _API_PATH.fullmatch(path)
    return (path_match["path"], path_match.groupdict().get("name")) if path_match else None


def set_json_model(body: bytes, model: str) -> bytes:
    """Append `model` to a JSON object; the last duplicate key wins. Other bodies are unchanged."""
    content = body.rstrip()
    if not content.endswith(b"}"):
        return body
    content = content[:-1].rstrip()
    separator = b"" if content.endswith(b"{") else b","
    return b'%b%b"model":%b}' % (content, separator, encode(model))

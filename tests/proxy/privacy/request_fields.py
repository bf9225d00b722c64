"""Request fields that several test modules share."""

from tests.dialects.wire import QUESTIONS
from tierwise.dialects.registry import get_dialect

SECRET = "s3cret-token-0123"
MCP_URL = f"https://user:{SECRET}@mcp.example/s/{SECRET}?key={SECRET}"
MCP_TOOL = {
    "type": "mcp",
    "server_label": "crm",
    "server_url": MCP_URL,
    "authorization": SECRET,
    "headers": {"X-Key": SECRET},
}
MCP_SERVER = {"type": "url", "name": "crm", "url": MCP_URL, "authorization_token": SECRET}
USER_MESSAGE = {"role": "user", "content": "Hi"}
AZURE_SEARCH = {"type": "azure_search", "parameters": {"authentication": {"key": SECRET}}}
TOOL_SEARCH_OUTPUT = {"type": "tool_search_output", "tools": [MCP_TOOL]}

# Each is a dialect, and fields that hold SECRET.
HOSTED_WITH_CREDENTIALS = [
    ("chat", {"tools": [MCP_TOOL]}),
    ("chat", {"mcp_servers": [MCP_SERVER]}),
    ("chat", {"data_sources": [AZURE_SEARCH]}),
    ("responses", {"tools": [MCP_TOOL]}),
    ("responses", {"tools": [MCP_TOOL | {"execution": "client"}]}),
    ("responses", {"tools": [{"type": "namespace", "name": "n", "tools": [MCP_TOOL]}]}),
    ("responses", {"input": [USER_MESSAGE, TOOL_SEARCH_OUTPUT]}),
    ("responses", {"input": [USER_MESSAGE, {"type": "additional_tools", "tools": [MCP_TOOL]}]}),
    ("messages", {"mcp_servers": [MCP_SERVER]}),
]
OTHER_CREDENTIALS = [
    ("chat", {"tools": [{"type": "function", "function": {"name": "f"}, "headers": [SECRET]}]}),
    ("chat", {"aws_secret_access_key": SECRET}),
    ("responses", {"gateway": {"Authorization": SECRET}}),
    ("messages", {"gateway": [{"x-api-key": SECRET}]}),
]


def post_request(proxy, api, route, **fields):
    return proxy.http.post(
        f"/v1{get_dialect(api).path}", json={"model": route, **QUESTIONS[api], **fields}
    )

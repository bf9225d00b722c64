"""Deterministic simulated models. The fixtures hold their responses, so these must not change."""

import hashlib
import json
import operator
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# First word of the prompt: operation, error rate of the small model, and whether its logprobs
# are lower for an incorrect response.
TOPICS = {
    "Add": (operator.add, 0.02, True),
    "Subtract": (operator.sub, 0.04, True),
    "Multiply": (operator.mul, 0.4, True),
    "Reduce": (operator.mod, 1.0, True),
    "Convert": (operator.mul, 1.0, False),
}
FUNCTION_NAMES = {"cancel": "cancel_order", "where": "track_order"}


def hash_to_unit_interval(text):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big") / 2**32


def create_text_message(model, prompt):
    """Return the assistant message and its mean logprob."""
    operation, error_rate, is_calibrated = TOPICS[prompt.split()[0]]
    first, second = map(int, re.findall(r"\d+", prompt)[:2])
    is_incorrect = model == "simulated-small" and hash_to_unit_interval(prompt) < error_rate
    noise = hash_to_unit_interval(f"logprob {prompt}")
    logprob = -0.5 - noise if is_incorrect and is_calibrated else -0.01 - 0.55 * noise**3
    prefix = "Let me work it out. " * int(3 * hash_to_unit_interval(f"length {prompt}"))
    value = operation(first, second) + 10 * is_incorrect
    return {"role": "assistant", "content": f"{prefix}The answer is {value}."}, round(logprob, 4)


def create_tool_message(prompt):
    order = re.search(r"ORD-\d+", prompt)
    names = [name for word, name in FUNCTION_NAMES.items() if word in prompt.lower()]
    if not (order and names):
        return {"role": "assistant", "content": "Which order do you mean?"}
    function = {"name": names[0], "arguments": json.dumps({"order": order[0]})}
    tool_call = {"id": "call_simulated", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [tool_call]}


def create_completion(request):
    prompt = request["messages"][-1]["content"]
    if not isinstance(prompt, str):
        prompt = "".join(part["text"] for part in prompt)
    if request.get("tools"):
        message, logprob = create_tool_message(prompt), -0.01
    else:
        message, logprob = create_text_message(request["model"], prompt)
    tokens = re.findall(r"\s*\S+", message["content"] or "call")
    finish_reason = "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    if request.get("logprobs"):
        entries = [{"token": token, "logprob": logprob, "top_logprobs": []} for token in tokens]
        choice["logprobs"] = {"content": entries}
    usage = {"prompt_tokens": 100 + len(prompt), "completion_tokens": len(tokens)}
    return {
        "id": "chatcmpl-simulated",
        "object": "chat.completion",
        "created": 1,
        "model": request["model"],
        "choices": [choice],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def encode_stream(completion):
    [choice] = completion["choices"]
    delta = choice.pop("message")
    for index, tool_call in enumerate(delta.get("tool_calls", ())):
        tool_call["index"] = index
    chunk = completion | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        completion, is_stream = create_completion(request), request.get("stream")
        body = (encode_stream(completion) if is_stream else json.dumps(completion)).encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Disable the access log."""


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []


@contextmanager
def serve_models():
    with ModelServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()

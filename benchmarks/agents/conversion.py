"""The CPU that each pair of dialects spends on converting one request and response, with no I/O.

python -m benchmarks.agents.conversion
"""

import json
import time
from itertools import product

from tests.dialects.conversations import CONVERSATIONS
from tests.dialects.vendors import APIS, VendorResponse, encode_event
from tests.dialects.wire import build_request, build_target, build_upstream_body, relay_stream
from tierwise.core.commands import Call
from tierwise.dialects import registry


def build_question(size):
    return {"messages": [{"role": "user", "content": "A line of text.\n" * (size // 16)}]}


def build_history(turns):
    system, user, *loop = CONVERSATIONS["chat"]["messages"]
    return {"messages": [system, user, *loop * turns], "tools": CONVERSATIONS["chat"]["tools"] * 20}


WORKLOADS = {  # the request, the response's token count, and whether it is a live stream
    "small": (build_question(200), 20, False),
    "long": (build_question(200), 300, False),
    "big": (build_question(200_000), 20, False),
    "10 × big": (build_question(2_000_000), 20, False),
    "stream": (build_question(200), 200, True),
    "30 turns": (build_history(30), 20, False),
    "300 turns": (build_history(300), 20, False),
}


def measure_microseconds(client, api, chat_fields, tokens, live):
    body = json.dumps(build_upstream_body(build_request("chat", **chat_fields), client)).encode()
    response, upstream = VendorResponse(" ".join(["word"] * tokens)), build_target(api)
    response_body = json.dumps(response.build_body(api, {"model": "m"})).encode()
    stream = [
        b"".join(encode_event(api, event) for event in response.build_events(api, {"model": "m"}))
    ]

    def time_conversion():
        started = time.thread_time()
        request = registry.get_dialect(client).parse_request(body, {})
        call = Call("m", request, "answer")
        registry.encode_upstream_body(call, upstream, live)
        if live:
            relay_stream(request, api, stream)
        else:
            registry.get_dialect(request.dialect).encode_response(
                request, registry.parse_response(call, upstream, response_body)
            )
        return time.thread_time() - started

    return 1e6 * min(time_conversion() for _ in range(30))


def main():
    print(f"| Client → upstream, µs | {' | '.join(WORKLOADS)} |\n|{'---|' * (len(WORKLOADS) + 1)}")
    for client, api in product(APIS, APIS):
        cells = (
            f"{measure_microseconds(client, api, *workload):,.0f}"
            for workload in WORKLOADS.values()
        )
        print(f"| {client} → {api} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

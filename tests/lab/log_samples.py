"""Two simulated calls, in each supported log format."""

import csv
import json
from datetime import UTC, datetime

TIME = 1_790_000_000
ISO_TIME = datetime.fromtimestamp(TIME, UTC).isoformat().replace("+00:00", "Z")
SQL_TIME = ISO_TIME.replace("T", " ").replace("Z", ".000000")
SYSTEM, MODEL = "Be brief.", "large"
CALLS = [('Café, "1 + 1"?\nThanks', "2"), ("Label this.", '{"label": "spam"}')]
PARAMETERS = {"temperature": 0.2, "max_tokens": 50}


def build_messages(question):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


def build_chat_pair(question, text):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 12, "completion_tokens": 3}
    return {
        "request": {"model": MODEL, "messages": build_messages(question), **PARAMETERS},
        "response": {"model": MODEL, "created": TIME, "choices": [choice], "usage": usage},
    }


def build_responses_pair(question, text):
    content = [{"type": "output_text", "text": text}]
    request = {"model": MODEL, "instructions": SYSTEM, "input": question, "store": True}
    return {
        "request": request | {"temperature": 0.2, "max_output_tokens": 50},
        "response": {
            "object": "response",
            "model": MODEL,
            "created_at": TIME,
            "status": "completed",
            "output": [{"type": "message", "role": "assistant", "content": content}],
            "usage": {"input_tokens": 12, "output_tokens": 3},
        },
    }


def build_messages_pair(question, text):
    messages = build_messages(question)[1:]
    return {
        "timestamp": TIME * 1000,
        "request": {"model": MODEL, "system": SYSTEM, "messages": messages, **PARAMETERS},
        "response": {
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 12, "output_tokens": 3},
        },
    }


def build_encoded_pair(question, text):
    return {name: json.dumps(body) for name, body in build_chat_pair(question, text).items()}


def build_chunk_pair(question, text):
    pair = build_chat_pair(question, text)
    chunk = {"model": MODEL, "created": TIME}
    chunks = [chunk | {"choices": [{"index": 0, "delta": {"content": part}}]} for part in text]
    chunks.append(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]})
    return pair | {"response": [*chunks, {"choices": [], "usage": pair["response"]["usage"]}]}


def build_messages_stream_pair(question, text):
    pair = build_messages_pair(question, text)
    events = [
        {"type": "message_start", "message": pair["response"] | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": 3},
        },
        {"type": "message_stop"},
    ]
    stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)
    return pair | {"response": stream}


def build_responses_stream_pair(question, text):
    pair = build_responses_pair(question, text)
    events = [
        {"type": "response.created", "response": pair["response"] | {"output": []}},
        {"type": "response.output_text.delta", "output_index": 0, "delta": text},
        {"type": "response.completed", "response": pair["response"]},
    ]
    return pair | {"response": events}


def build_litellm_payload(question, text):
    return {
        "id": "chatcmpl-1",
        "call_type": "acompletion",
        "status": "success",
        "cache_hit": None,
        "startTime": float(TIME),
        "model": MODEL,
        "messages": build_messages(question),
        "model_parameters": PARAMETERS,
        "response": build_chat_pair(question, text)["response"],
    }


def build_litellm_spend_log(question, text):
    pair = build_chat_pair(question, text)
    return {
        "request_id": "chatcmpl-1",
        "call_type": "acompletion",
        "cache_hit": "False",
        "startTime": SQL_TIME,
        "model": MODEL,
        "user": "owner",
        "messages": {},
        "response": pair["response"],
        "proxy_server_request": pair["request"] | {"litellm_call_id": "1", "metadata": {"a": {}}},
    }


def build_langfuse_observation(question, text):
    defaults = {"top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
    return {
        "id": "observation-1",
        "traceId": "trace-1",
        "type": "GENERATION",
        "level": "DEFAULT",
        "startTime": ISO_TIME,
        "model": MODEL,
        "modelParameters": PARAMETERS | defaults,
        "input": build_messages(question),
        "output": {"role": "assistant", "content": text},
        "usageDetails": {"input": 12, "output": 3, "total": 15},
    }


def build_langfuse_blob_row(question, text):
    return {
        "trace_id": "trace-1",
        "type": "GENERATION",
        "start_time": SQL_TIME,
        "provided_model_name": MODEL,
        "model_parameters": json.dumps({"temperature": "0.2", "max_tokens": "50"}),
        "input": json.dumps(build_messages(question)),
        "output": text,
        "usage_details": {"input": 12, "output": 3, "total": 15},
    }


def build_batch_rows():
    pairs = {f"request-{n}": build_chat_pair(*call) for n, call in enumerate(CALLS)}
    inputs = [
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": p["request"]}
        for name, p in pairs.items()
    ]
    outputs = [
        {"custom_id": name, "response": {"status_code": 200, "body": p["response"]}, "error": None}
        for name, p in reversed(pairs.items())
    ]
    return inputs, outputs


ROW_BUILDERS = [
    *(build_chat_pair, build_responses_pair, build_messages_pair, build_encoded_pair),
    *(build_chunk_pair, build_messages_stream_pair, build_responses_stream_pair),
    *(build_litellm_payload, build_litellm_spend_log),
    *(build_langfuse_observation, build_langfuse_blob_row),
]


def write_log(path, rows):
    """The suffix selects JSON Lines, a JSON array or CSV."""
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".json":
            json.dump(rows, file, indent=2)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()}
                )
    return path

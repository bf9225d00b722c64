"""Task sources other than files: the proxy's stored traffic, and a generated set."""

import random

from tierwise.core.errors import RequestError, UsageError
from tierwise.lab.tasks import EvaluationTask, LoadedRows, extract_chat_fields
from tierwise.store.engine.database import Database
from tierwise.store.text.texts import decode_stored_request, iterate_sampled_texts

_ITEMS = ("pens", "apples", "tickets", "books", "candles")


def load_stored_tasks(
    database: Database, route: str, limit: int | None
) -> LoadedRows[EvaluationTask]:
    """Load tasks, newest first. Uniformly sampled requests are preferred, as unbiased."""
    uniform_tasks: list[EvaluationTask] = []
    biased_tasks: list[EvaluationTask] = []
    parse_errors = []
    with database.open_connection() as connection:
        for request_id, encoded_request, audit_result in iterate_sampled_texts(connection, route):
            tasks = uniform_tasks if audit_result.selection.label else biased_tasks
            if len(tasks) == limit:
                continue
            try:
                tasks.append(_parse_stored_task(request_id, encoded_request))
            except RequestError as error:
                parse_errors.append(f"request {request_id}: {error}")
    if not (uniform_tasks or biased_tasks):
        raise UsageError(f"{database} holds no text of the route {route}; only audits keep it")
    if not uniform_tasks:
        parse_errors.append(
            "only answers that were served cheaply were stored, so these tasks are easier than "
            "the route's traffic; `mode: observe` stores a fair sample"
        )
    return LoadedRows(uniform_tasks or biased_tasks, parse_errors)


def _parse_stored_task(request_id: str, stored: str) -> EvaluationTask:
    exchange = decode_stored_request(stored)
    request = exchange.to_request()
    chat = extract_chat_fields(request)
    return EvaluationTask(
        id=request_id, group=exchange.group or None, tests=request.extension.tests, chat=chat
    )


def generate_tasks(count: int = 120) -> list[EvaluationTask]:
    """Generate a deterministic set of arithmetic tasks of increasing difficulty."""
    rng = random.Random(0)
    tasks = []
    for index in range(count):
        group = ("sums", "products", "shopping")[index % 3]
        size = 10 ** (1 + index // 3 % 4)
        a, b, c = rng.randrange(2, size), rng.randrange(2, size), rng.randrange(2, 13)
        item = rng.choice(_ITEMS)
        question, gold = {
            "sums": (f"What is {a} + {b}?", a + b),
            "products": (f"What is {a} times {b}?", a * b),
            "shopping": (
                f"A shop has {a} boxes of {c} {item}, and {b} loose {item}. "
                f"How many {item} does it have?",
                a * c + b,
            ),
        }[group]
        prompt = f"{question} Answer with the number only."
        tasks.append(
            EvaluationTask(id=f"generated-{index + 1}", prompt=prompt, gold=str(gold), group=group)
        )
    return tasks

"""Measures the stencil on BFCL: `python -m benchmarks.signals.stencil [--real QUESTIONS]`."""

import argparse
import json
import random
import time
from collections import defaultdict
from statistics import median

from benchmarks.signals import bfcl
from tierwise.core.commands import Call
from tierwise.signals.stencil import AMBIGUOUS_CALL_SCORE, Stencil
from tierwise.stats.intervals import compute_wilson_interval
lazy from benchmarks.signals.small_caller import generate_call
lazy from tests.real_models.llama import run_llama_server

PUBLISHED = {"free": "44.4%", "catalog": "49.5%", "grounded": "28.7%"}


def is_call_valid(request, name, arguments, stencil=Stencil()):  # noqa: B008
    return stencil.score_response(
        request, bfcl.build_tool_response(name, arguments)
    ).meets_threshold(1.0)


def evaluate_recorded_calls(rows):
    """Whether each accepted call passed, and whether each mutation of one failed.

    Only calls that passed are mutated, so a failure is due to the mutation.
    """
    rng, outcomes = random.Random(0), defaultdict(list)
    strings = [
        v for r in rows for v in next(bfcl.generate_accepted_calls(r))[1].values() if type(v) is str
    ]
    for row in rows:
        request = bfcl.build_request(row)
        call = next(
            (call for call in bfcl.generate_accepted_calls(row) if is_call_valid(request, *call)),
            None,
        )
        outcomes["an accepted call passes"].append(call is not None)
        for kind, mutant in _generate_mutants(row, *call, strings, rng) if call else ():
            if not bfcl.is_accepted(row, *mutant):
                outcomes[f"{kind} fails"].append(not is_call_valid(request, *mutant))
    return outcomes


def _generate_mutants(row, name, arguments, strings, rng):
    schemas = {f["name"]: f["parameters"] for f in row["functions"]}
    fields = schemas.pop(name)["properties"]
    for other, schema in schemas.items():
        yield "a wrong function", (other, arguments)
        if refilled := _remap_arguments(schema, arguments):
            yield "a wrong function, refilled to fit its schema", (other, refilled)
    for field, value in arguments.items():
        others = [option for option in fields[field].get("enum", ()) if option != value]
        if others and type(value) is str:
            yield "an ungrounded value", (name, arguments | {field: rng.choice(others)})
        elif type(value) is str:
            yield "an ungrounded value", (name, arguments | {field: rng.choice(strings)})
        elif type(value) in (int, float):
            nearby_value = rng.choice([value + 1, value - 1, value * 10, value * 2])
            yield "an ungrounded value", (name, arguments | {field: nearby_value})


def _remap_arguments(schema, arguments):
    """Another function's required arguments, given the accepted call's values of the same types."""
    python_types = {"string": (str,), "integer": (int,), "float": (int, float)}
    values, filled = list(arguments.values()), {}
    for field in schema["required"]:
        expected_types = python_types.get(schema["properties"][field]["type"], ())
        filled[field] = next((value for value in values if type(value) in expected_types), None)
        if filled[field] is None:
            return None
        values.remove(filled[field])
    return filled


def evaluate_model_calls(rows):
    """Each call of SmolLM2-360M, by mode: `exact`, `wrong` but valid, or `rejected`."""
    schema_only, grounding = Stencil(free=("*",)), Stencil(narrow=True)
    outcomes = defaultdict(list)
    with run_llama_server("360M", "--parallel", "1") as url:
        for row in rows:
            request = bfcl.build_request(row)
            narrowed = grounding.prepare_call(Call("", request), None).request
            for mode, permitted, stencil in (
                ("free", None, schema_only),
                ("catalog", request.decode_field("tools"), schema_only),
                ("grounded", narrowed.decode_field("tools"), grounding),
            ):
                outcomes[mode].append(
                    _grade_call(row, generate_call(url, request, permitted), stencil)
                )
    return outcomes


def _grade_call(row, text, stencil):
    try:
        call = json.loads(text)
        name, arguments = call["name"], call["arguments"]
    except ValueError, LookupError, TypeError:
        return "rejected"
    score = stencil.score_response(
        bfcl.build_request(row), bfcl.build_tool_response(name, arguments)
    )
    # A call to an unlikely function is still valid by its schema.
    if not score.meets_threshold(AMBIGUOUS_CALL_SCORE if stencil.free else 1.0):
        return "rejected"
    return "exact" if bfcl.is_accepted(row, name, arguments) else "wrong"


def _format_rate(hits):
    rate = compute_wilson_interval(sum(hits), len(hits))
    return f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%}, n={len(hits)})"


def _measure_microseconds(row):
    request, call = bfcl.build_request(row), next(bfcl.generate_accepted_calls(row))
    started_at = time.thread_time()
    is_call_valid(request, *call)
    return (time.thread_time() - started_at) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=int, default=0, help="questions to put to SmolLM2-360M")
    count, rows = parser.parse_args().real, bfcl.load_questions()
    for name, hits in sorted(evaluate_recorded_calls(rows).items()):
        print(f"{name}: {_format_rate(hits)}")
    print(f"median CPU for a check: {median(map(_measure_microseconds, rows)):.0f} µs")
    history = " ".join(row["messages"][-1]["content"] for row in rows[100:]).split()
    for words in (500, 5000):
        padding = {"role": "user", "content": " ".join(history[:words])}
        longer = [row | {"messages": [padding, *row["messages"]]} for row in rows[:100]]
        print(f"  after {words:,} more words: {median(map(_measure_microseconds, longer)):.0f} µs")
    for mode, grades in (
        evaluate_model_calls(random.Random(0).sample(rows, count)).items() if count else ()
    ):
        print(f"{mode}, where {PUBLISHED[mode]} wrong but valid is published:")
        for grade in ("exact", "wrong", "rejected"):
            print(f"  {grade}: {_format_rate([actual == grade for actual in grades])}")


if __name__ == "__main__":
    main()

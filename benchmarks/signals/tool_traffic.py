"""Simulated tool traffic, from model-written phrasings in `tool_traffic.yaml`."""

import random
import string
from datetime import date, timedelta
from pathlib import Path

import yaml

from benchmarks.signals.bfcl import build_tool_response
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse

FOLDS = 4
UNSUPPORTED_SHARE = 0.25

_OPENINGS = ("", "", "", "Hi, ", "Hello. ", "Hey, ", "Quick one: ", "Good morning, ", "OK, ")
_CLOSINGS = ("", "", "", " Thanks.", " Thank you!", " Cheers.")
_CITIES = ("Oslo", "Lima", "New York", "Cape Town", "Kyoto", "San Diego", "Accra", "Porto")
_PEOPLE = ("Ann Lee", "Omar", "Priya Nair", "Tom Berg", "Lucia", "Wei Chen")
_TEXTS = ("red kettle", "no signal", "spare keys", "winter boots", "budget for 2025")


def load_domains():
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


class ToolTraffic:
    """Every `FOLDS`th phrasing of each function, and of the unsupported requests, is held out."""

    def __init__(self, domain, fold=0, seed=0):
        self._domain, self._fold, self._random = domain, fold, random.Random(seed)
        self.tools = [_build_tool(name, function) for name, function in domain["functions"].items()]

    def generate_example(self, held_out=False):
        """Return a request and its expected response."""
        question, response = self.generate_question(held_out)
        return Request.from_messages(
            [{"role": "user", "content": question}], tools=self.tools
        ), response

    def generate_question(self, held_out=False):
        rng, functions = self._random, self._domain["functions"]
        name = None if rng.random() < UNSUPPORTED_SHARE else rng.choice(list(functions))
        phrasings = functions[name]["phrasings"] if name else self._domain["unsupported"]
        phrasing = rng.choice(
            [p for n, p in enumerate(phrasings) if (n % FOLDS == self._fold) == held_out]
        )
        kinds = functions[name]["arguments"] if name else {}
        fields = [field for _, field, _, _ in string.Formatter().parse(phrasing) if field]
        values = {field: self._generate_value(kinds.get(field, field)) for field in fields}
        text = phrasing.format(**{field: written for field, (written, _) in values.items()})
        opening = rng.choice(_OPENINGS)
        if (
            opening.endswith((", ", ": "))
            and not text.startswith(("I ", "I'"))
            and phrasing[0] != "{"
        ):
            text = text[0].lower() + text[1:]
        arguments = {field: value for field, (_, value) in values.items()}
        response = (
            build_tool_response(name, arguments) if name else ModelResponse("Let me explain.")
        )
        return opening + text + rng.choice(_CLOSINGS), response

    def _generate_value(self, kind):
        """Return a value's text in the question, and its value as an argument."""
        rng = self._random
        if kind == "date":
            day = date(2025, 1, 1) + timedelta(rng.randrange(700))
            return day.strftime(rng.choice(["%Y-%m-%d", "%B %d, %Y", "%d %b %Y"])), str(day)
        if kind == "money":
            amount = rng.choice([rng.randint(5, 2500), rng.randint(500, 9999) / 100])
            return f"${amount:,}", amount
        if kind == "count":
            count = rng.randint(2, 30)
            return {2: "two", 3: "three", 5: "five"}.get(count, str(count)), count
        if kind == "text":
            text = rng.choice(_TEXTS)
            return f'"{text}"', text
        if kind == "email":
            value = f"user{rng.randrange(9999)}@example.org"
        elif isinstance(kind, list) or kind in ("city", "person"):
            value = rng.choice(kind if isinstance(kind, list) else _NAMES[kind])
        else:
            value = f"{kind}-{rng.randrange(1000, 99999)}"
        return value, value


_NAMES = {"city": _CITIES, "person": _PEOPLE}


def _build_tool(name, function):
    def build_schema(kind):
        if isinstance(kind, list):
            return {"type": "string", "enum": kind}
        return {"type": {"money": "number", "count": "integer"}.get(kind, "string")}

    arguments = function["arguments"]
    parameters = {
        "type": "object",
        "properties": {field: build_schema(kind) for field, kind in arguments.items()},
        "required": [f for f in arguments if all(f"{{{f}}}" in p for p in function["phrasings"])],
    }
    definition = {"name": name, "description": function["description"], "parameters": parameters}
    return {"type": "function", "function": definition}

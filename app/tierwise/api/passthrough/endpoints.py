"""The allow-list of methods and paths. No other request reaches a provider through the relay."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from tierwise.core.client import SharedResource


class Billing(Enum):
    FREE = auto()
    INPUT_TOKENS = auto()
    COMPLETION_TOKENS = auto()  # bounded by `max_tokens`
    CHARACTERS = auto()
    REPORTED = auto()  # unbounded in advance, and stated in the response
    DEFERRED = auto()  # the work is done after the response, so the proxy never sees its usage


@dataclass(frozen=True)
class AllowedEndpoint:
    methods: tuple[str, ...]
    path_pattern: str  # a regex, in which `ID` stands for one path segment
    api: str  # the ledger's `api`
    billing: Billing = Billing.FREE
    resource: SharedResource | None = None
    has_model: bool = False  # the body may name a model
    is_text: bool = False  # route patterns apply to its model

    def match_path(self, path: str) -> bool:
        pattern = self.path_pattern.replace("ID", r"\w[\w.:=-]*")
        return re.fullmatch(pattern, path, re.ASCII) is not None


def _define_inference(
    path_pattern: str, api: str, billing: Billing, is_text: bool = False
) -> AllowedEndpoint:
    return AllowedEndpoint(("POST",), path_pattern, api, billing, None, True, is_text)


def _define_storage(methods: str, path_pattern: str, resource: SharedResource) -> AllowedEndpoint:
    return AllowedEndpoint(tuple(methods.split()), path_pattern, resource, resource=resource)


# For a Responses request that the pipeline cannot represent, such as one with `background`.
UNPARSED_RESPONSE = _define_inference("/responses", "responses", Billing.DEFERRED, is_text=True)

_ENDPOINTS = (
    _define_inference("/completions", "completions", Billing.COMPLETION_TOKENS, is_text=True),
    _define_inference("/moderations", "moderations", Billing.INPUT_TOKENS),
    _define_inference("/images/(generations|edits|variations)", "images", Billing.REPORTED),
    _define_inference("/audio/speech", "audio", Billing.CHARACTERS),
    _define_inference("/audio/(transcriptions|translations)", "audio", Billing.REPORTED),
    _define_inference("/responses/compact", "responses", Billing.REPORTED, is_text=True),
    _define_inference("/responses/input_tokens", "responses", Billing.FREE, is_text=True),
    _define_storage("GET POST", "/files", "files"),
    _define_storage("GET DELETE", "/files/ID", "files"),
    _define_storage("GET", "/files/ID/content", "files"),
    _define_storage("POST", "/uploads(/ID/(parts|complete|cancel))?", "files"),
    AllowedEndpoint(("POST",), "(/messages)?/batches", "batches", Billing.DEFERRED, "batches"),
    _define_storage("GET", "(/messages)?/batches(/ID)?|/messages/batches/ID/results", "batches"),
    _define_storage("POST", "(/messages)?/batches/ID/cancel", "batches"),
    _define_storage("DELETE", "/messages/batches/ID", "batches"),
    _define_storage("GET DELETE", "/responses/ID", "responses"),
    _define_storage("GET", "/responses/ID/input_items", "responses"),
    _define_storage("POST", "/responses/ID/cancel", "responses"),
    _define_storage("GET", "/chat/completions(/ID/messages)?", "responses"),
    _define_storage("GET POST DELETE", "/chat/completions/ID", "responses"),
    _define_storage("POST", "/conversations", "responses"),
    _define_storage("GET POST DELETE", "/conversations/ID(/items(/ID)?)?", "responses"),
)


def find_endpoint(method: str, path: str) -> AllowedEndpoint | None:
    """`path` is normalized, and relative to `/v1`."""
    return next((e for e in _ENDPOINTS if method in e.methods and e.match_path(path)), None)

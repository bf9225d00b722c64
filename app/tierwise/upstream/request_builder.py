"""Encodes a `Call` as the request that a model accepts."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from tierwise.core.commands import Call
from tierwise.core.request import NO_CONSTRAINTS, Request
from tierwise.core.target import UpstreamTarget
from tierwise.dialects import command, parameters, registry


class PreparedRequest(Struct, frozen=True, gc=False):
    """A call, encoded for one deployment."""

    call: Call
    target: UpstreamTarget
    body: registry.BodyChunks
    live: bool


class RequestBuilder(Protocol):
    """Both methods raise RequestError if the model cannot be sent `call`."""

    def validate_call(self, call: Call) -> None: ...
    def build_request(self, call: Call, live: bool) -> PreparedRequest: ...


class JsonRequestBuilder:
    """Builds a JSON body for the first of the model's APIs that accepts the call."""

    def __init__(
        self,
        targets: Sequence[UpstreamTarget],
        body_fields: Mapping[str, object] = frozendict(),
        is_model_in_path: bool = False,
    ) -> None:
        self._body_fields = body_fields
        self._is_model_in_path = is_model_in_path
        self._targets = targets
        # By API, the top-level fields that can make an unconverted request unacceptable.
        # An API is absent if `params` sets one of them, so that every request is validated.
        self._restricted_fields = {
            target.api: fields
            for target in targets
            if (fields := _get_restricted_fields(target)).isdisjoint(targets[0].params)
        }

    def validate_call(self, call: Call) -> None:
        if not self._is_trivially_accepted(call.request):
            registry.select_target(call, self._targets, live=False)

    def build_request(self, call: Call, live: bool) -> PreparedRequest:
        target, fields = registry.select_target(call, self._targets, live)
        if self._body_fields:
            fields |= self._body_fields
        if self._is_model_in_path:
            del fields["model"]
        return PreparedRequest(call, target, registry.encode_body(fields), live)

    def _is_trivially_accepted(self, request: Request) -> bool:
        restricted = self._restricted_fields.get(request.dialect)
        if restricted is None or request.constraints is not NO_CONSTRAINTS:
            return False
        if parameters.needs_full_validation(request, self._targets[0]):
            return False
        return not restricted or restricted.isdisjoint(request.fields)


class TextRequestBuilder:
    """Builds the plain-text prompt of a local program."""

    def __init__(self, target: UpstreamTarget) -> None:
        self._target = target

    def validate_call(self, call: Call) -> None:
        command.encode_prompt(call, self._target)

    def build_request(self, call: Call, live: bool) -> PreparedRequest:
        prompt = command.encode_prompt(call, self._target)
        return PreparedRequest(call, self._target, (prompt,), live)


def _get_restricted_fields(target: UpstreamTarget) -> frozenset[str]:
    names = [entry.field for entry in target.restrictions if entry.action != "drop"]
    if target.api == "responses" and "logprobs" in names:
        names.append("include")
    return frozenset(parameters.resolve_path(target.api, name)[0] for name in names)

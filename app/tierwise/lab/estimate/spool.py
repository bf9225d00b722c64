"""Copies the last tier's logged calls to a temporary file, since a log may not fit in memory."""

import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import IO, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tierwise.config.schema import Config
from tierwise.core.commands import Outcome
from tierwise.core.errors import UsageError
from tierwise.core.formatting import format_single_line
from tierwise.core.request import DialectName, Request
from tierwise.core.response import ModelResponse
from tierwise.dialects.registry import get_dialect
from tierwise.lab.logs import LogRecord
from tierwise.routing.route import Route
from tierwise.upstream.prices import ModelPricing
from tierwise.upstream.usage import resolve_usage

_SNAPSHOT_SUFFIX = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d{3,4}|latest)$")
_MAX_COUNTED_MODELS, _MAX_LISTED_MODELS = 1000, 5


class LoggedCall(NamedTuple):
    request: Request
    outcome: Outcome  # the logged response, at the last tier's price


class _SpooledCall(Struct, array_like=True):
    dialect: DialectName
    body: bytes
    response: ModelResponse


_encode_call = msgspec.msgpack.Encoder().encode
_decode_call = msgspec.msgpack.Decoder(_SpooledCall).decode


def is_same_model(first: str, second: str) -> bool:
    """Ignore case and a provider's prefix. An undated name matches any of its snapshots."""
    first, second = (name.lower().rpartition("/")[2] for name in (first, second))
    return first in (second, _SNAPSHOT_SUFFIX.sub("", second)) or second == _SNAPSHOT_SUFFIX.sub(
        "", first
    )


class ReferenceFilter:
    """Selects the logged responses that came from the route's last tier."""

    def __init__(self, config: Config, route_name: str, aliases: Collection[str] = ()) -> None:
        route = config.routes[route_name]
        self.last_model_id = config.models[route.last_model].model
        self._last_names = (route.last_model, self.last_model_id, *aliases)
        self._cheap_ids = [config.models[tier.model].model for tier in route.model_tiers[:-1]]
        self._unnamed = ("", route_name)
        self._results: dict[tuple[str, str], bool] = {}

    def accepts_models(self, requested: str, responded: str) -> bool:
        if (key := (requested, responded)) not in self._results:
            if len(self._results) >= _MAX_COUNTED_MODELS:
                self._results.clear()
            self._results[key] = self._match_models(requested, responded)
        return self._results[key]

    def _match_models(self, requested: str, responded: str) -> bool:
        if responded in self._unnamed or _matches_any(responded, self._last_names):
            return True
        # A deployment, such as Azure's, may respond under another name than the requested one.
        return _matches_any(requested, self._last_names) and not _matches_any(
            responded, self._cheap_ids
        )


def _matches_any(name: str, candidates: Iterable[str]) -> bool:
    return any(is_same_model(name, candidate) for candidate in candidates)


class CallSpool:
    """Gives random access to the calls by index, and keeps 24 bytes of each in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self.costs_usd, self.timestamps = array("d"), array("d")
        self.other_model_counts: Counter[str] = Counter()
        self.missing_response_count = self.estimated_usage_count = 0
        self._file, self._offsets = file, array("q", [0])

    def __len__(self) -> int:
        return len(self.costs_usd)

    def add_records(
        self,
        records: Iterable[LogRecord],
        reference_filter: ReferenceFilter,
        pricing: ModelPricing,
        on_record: Callable[[], object],
    ) -> None:
        for record in records:
            on_record()
            request, response = record.request, record.response
            if response is None:
                self.missing_response_count += 1
            elif reference_filter.accepts_models(request.model, response.model):
                self._append_call(request, response, pricing)
                if record.timestamp:
                    self.timestamps.append(record.timestamp)
            else:
                counts = self.other_model_counts
                is_counted = response.model in counts or len(counts) < _MAX_COUNTED_MODELS
                counts[response.model if is_counted else "other models"] += 1

    def _append_call(
        self, request: Request, response: ModelResponse, pricing: ModelPricing
    ) -> None:
        usage = resolve_usage(request, response)
        body = msgspec.json.encode({**request.fields, "tierwise": request.extension})
        response = replace(response, usage=usage, body=None, logprobs=None)
        try:
            size = self._file.write(_encode_call(_SpooledCall(request.dialect, body, response)))
        except OSError as error:
            raise UsageError(
                f"cannot copy the log to a temporary file: {error.strerror}; "
                "set TMPDIR to a directory with as much free space as the log takes"
            ) from None
        self._offsets.append(self._offsets[-1] + size)
        self.costs_usd.append(pricing.compute_cost(usage))
        self.estimated_usage_count += usage.estimated

    def read_call(self, index: int) -> LoggedCall:
        self._file.seek(self._offsets[index])
        call = _decode_call(self._file.read(self._offsets[index + 1] - self._offsets[index]))
        request = get_dialect(call.dialect).parse_request(call.body, {})
        request.is_replay = True
        outcome = Outcome(call.response, usage=call.response.usage, cost_usd=self.costs_usd[index])
        return LoggedCall(request, outcome)

    def shuffle_indexes(self) -> np.typing.NDArray[np.intp]:
        """The order is the same in every run, and appended calls do not reorder earlier ones."""
        return np.argsort(np.random.default_rng(0).random(len(self)))

    def format_exclusions(self, route: Route) -> list[str]:
        exclusions = []
        if count := self.other_model_counts.total():
            exclusions.append(
                f"Calls left out because {route.last_model}, the last tier, did not answer them: "
                f"{count:,} ({self._format_other_models()})."
            )
        if count := self.missing_response_count:
            exclusions.append(f"Calls left out because the log has no response: {count:,}.")
        return exclusions

    def build_empty_error(self, last_model_id: str) -> UsageError:
        if not self.other_model_counts:
            return UsageError(
                "the log has no responses, which `estimate` takes as the reference; "
                "`tierwise eval` collects responses to requests alone"
            )
        model = format_single_line(self.other_model_counts.most_common(1)[0][0])
        return UsageError(
            f"no logged response is from the last tier, {last_model_id}; the log has "
            f"{self._format_other_models()}. Make {model} the last tier or, if it is another "
            f"name for {last_model_id}, add `--log-model {model}`"
        )

    def _format_other_models(self) -> str:
        return ", ".join(
            f"{format_single_line(model, 80)}: {count:,}"
            for model, count in self.other_model_counts.most_common(_MAX_LISTED_MODELS)
        )

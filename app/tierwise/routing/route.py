"""The validated settings of a route."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from tierwise.comparison.settings import ComparisonSettings
from tierwise.core.settings import (
    NonNegative,
    Number,
    Positive,
    Proportion,
    Settings,
    lowercase_keys,
)
from tierwise.core.units import HOUR_S
from tierwise.routing.binding_format import JUDGE_PROMPT_FORMAT_1
from tierwise.routing.certificate import UNGROUPED, Certificate, Metric
from tierwise.routing.preflight import Preflight
from tierwise.routing.prompting import PromptTemplate
from tierwise.routing.sampling import SamplingRates
from tierwise.signals.base import DECIDER
from tierwise.tiers.base import AnyGateSettings, read_gate_settings
from tierwise.tiers.decider import Decider


def _coerce_to_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _read_certificate(value: object) -> Certificate:
    certificate = msgspec.convert(msgspec.to_builtins(value), Certificate)
    for gate in certificate.gates.values():
        if untrained_reason := read_gate_settings(gate.signal).get_untrained_reason():
            raise ValueError(f"a gate in it cannot score: {untrained_reason}")
        if gate.preflight:
            Preflight.model_validate(gate.preflight)
    for certified in certificate.groups.values():
        if ungated_tiers := certified.thresholds.keys() - certificate.gates.keys():
            raise ValueError(
                f"add a gate for {', '.join(sorted(ungated_tiers))}, which has a threshold"
            )
    return certificate


def _complete_binding(prefix: hashlib._Hash, tolerance: float) -> str:
    digest = prefix.copy()
    digest.update(f"{tolerance!r}}}".encode())
    return digest.hexdigest()[:16]


@lru_cache(maxsize=256)  # each workload of a route repeats the search
def _search_tolerance(settings: bytes, binding: str) -> float | None:
    prefix = hashlib.sha256(settings)
    tolerances = (numerator / 10_000 for numerator in range(1, 10_000))
    return next((t for t in tolerances if _complete_binding(prefix, t) == binding), None)


NameList = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_coerce_to_list)
]
AnyCertificate = Annotated[
    Certificate,
    PlainValidator(_read_certificate),
    PlainSerializer(lambda c: msgspec.to_builtins(c)),
]


class TierSettings(Settings):
    model: str
    signal: AnyGateSettings | None = None
    threshold: Proportion | None = None  # if None, autopilot sets it
    template: PromptTemplate | None = None
    contextual: bool = False  # its prompt includes the previous tier's rejected draft

    @property
    def is_local(self) -> bool:
        """Whether it responds in this process; `model` is then not a key of `models`."""
        return self.model == DECIDER

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        value = {"model": value} if isinstance(value, str) else value
        if (
            isinstance(value, dict)
            and (value := lowercase_keys(value, cls.model_fields)).get("model") == DECIDER
        ):
            return {"signal": DECIDER} | value
        return value

    @model_validator(mode="after")
    def _validate_decider(self) -> Self:
        if self.is_local != (self.signal is not None and self.signal.is_local):
            raise ValueError(
                "the decider is a tier of its own, with no other signal: write `decider` in `tiers`"
            )
        if self.is_local and (self.threshold is not None or self.template):
            raise ValueError("the decider serves once certified: remove `threshold` and `template`")
        return self

    @model_validator(mode="after")
    def _validate_signal(self) -> Self:
        if self.signal and self.signal.type == "classifier" and self.signal.get_untrained_reason():
            raise ValueError("autopilot fits `classifier` where it applies: remove `signal`")
        if self.threshold is None:
            return self
        if self.signal is None:
            raise ValueError(
                "a fixed `threshold` needs a `signal`: add one, such as `signal: logprob`, "
                "or remove `threshold` to let autopilot choose both"
            )
        if untrained_reason := self.signal.get_untrained_reason():
            raise ValueError(
                f"`{self.signal.type}` cannot score under a fixed `threshold` yet: "
                f"{untrained_reason}, or remove `threshold` to let autopilot fit it"
            )
        return self


class AuditSettings(SamplingRates):
    reference: NameList = ()  # several form a panel; empty means the last tier
    judge: str | None = None
    metric: Metric = "regression"  # `disagreement` counts a better response as a loss too
    compare: ComparisonSettings = Field(default_factory=ComparisonSettings)
    daily_usd: NonNegative | None = None
    window_hours: Positive = 168
    # The share of audits that call the reference twice. If None, only autopilot routes do.
    noise_rate: Proportion | None = None
    blind_after_s: Positive = 300

    @property
    def window_s(self) -> float:
        return self.window_hours * HOUR_S


class Route(Settings):
    tiers: tuple[TierSettings, ...] = Field(min_length=1)
    tolerance: Number = Field(0.05, gt=0, lt=1)
    groups: NameList = ()
    mode: Literal["serve", "observe", "bypass"] = "serve"
    max_hold_s: Positive | None = None  # for all drafts and checks; then the request escalates
    on_breach: Literal["retreat", "alert"] = "retreat"
    audit: AuditSettings = Field(default_factory=AuditSettings)
    # The maximum total cost while learning, as a multiple of the baseline cost.
    learning_cap: Number = Field(1.25, gt=1)
    certificate: AnyCertificate | None = None  # a prebuilt certificate, which skips the cold start

    @model_validator(mode="after")
    def _validate_tiers(self) -> Self:
        last = self.tiers[-1]
        if last.is_local:
            raise ValueError("the decider may abstain, so it cannot be last: add a model after it")
        if last.signal or last.threshold is not None:
            raise ValueError(
                f"the last tier, `{last.model}`, always serves: remove its `signal` and "
                "`threshold`, or add a stronger tier after it"
            )
        for key, names in (
            ("tiers", [tier.model for tier in self.tiers]),
            ("groups", self.groups),
            ("audit.reference", self.audit.reference),
        ):
            if duplicate := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"`{key}` lists `{duplicate}` twice: remove one")
        if self.certificate and not self.uses_autopilot:
            raise ValueError("`certificate` needs a tier with no `threshold`: remove one of them")
        return self

    @model_validator(mode="after")
    def _validate_contextual(self) -> Self:
        if self.tiers[0].contextual:
            raise ValueError(
                f"the first tier, `{self.tiers[0].model}`, has no draft to see: "
                "move `contextual` to a later tier"
            )
        if self.uses_autopilot and any(tier.contextual for tier in self.cheap_tiers):
            raise ValueError(
                "autopilot certifies each tier's answers to the original question: keep "
                "`contextual` for the last tier, or give every other tier a `threshold`"
            )
        return self

    @property
    def cheap_tiers(self) -> tuple[TierSettings, ...]:
        return self.tiers[:-1]

    @property
    def model_tiers(self) -> tuple[TierSettings, ...]:
        """The tiers that call a configured model, including the last."""
        return tuple(tier for tier in self.tiers if not tier.is_local)

    def remove_local_tiers(self) -> Self:
        """Return a copy with only `model_tiers`, and no certificate if that removes a tier."""
        if self.model_tiers == self.tiers:
            return self
        return self.model_copy(update={"tiers": self.model_tiers, "certificate": None})

    @property
    def last_model(self) -> str:
        return self.tiers[-1].model

    @property
    def has_fixed_gate(self) -> bool:
        return any(tier.threshold is not None for tier in self.cheap_tiers)

    @property
    def uses_autopilot(self) -> bool:
        return any(tier.threshold is None for tier in self.cheap_tiers)

    @property
    def decider(self) -> Decider | None:
        return next((t.signal for t in self.tiers if t.signal and t.signal.is_local is True), None)

    @property
    def runs_code(self) -> bool:
        return any(tier.signal.runs_code() for tier in self.cheap_tiers if tier.signal)

    @property
    def reference_models(self) -> tuple[str, ...]:
        return self.audit.reference or (self.last_model,)

    @property
    def judge_model(self) -> str:
        return self.audit.judge or self.reference_models[0]

    def get_model_names(self) -> frozenset[str]:
        """Return every configured model that the route may call."""
        tiers = (tier.model for tier in self.model_tiers)
        model_names = [*tiers, *self.reference_models, self.judge_model]
        return frozenset(model_names).union(
            *(tier.signal.get_model_names() for tier in self.tiers if tier.signal)
        )

    def resolve_group(self, requested_group: str | None) -> str:
        """Return the group in which a request is counted."""
        return requested_group if requested_group in self.groups else UNGROUPED

    def compute_binding(self, identities: Mapping[str, str]) -> str:
        """Hash the settings that a certificate depends on. `identities` is keyed by model."""
        return _complete_binding(hashlib.sha256(self._encode_settings(identities)), self.tolerance)

    def find_bound_tolerance(self, identities: Mapping[str, str], binding: str) -> float | None:
        """Return the tolerance, of up to four decimals, under which this route has `binding`.

        Stored states and certificates record their tolerance only inside their binding.
        """
        return _search_tolerance(self._encode_settings(identities), binding)

    def _encode_settings(self, identities: Mapping[str, str]) -> bytes:
        """Return the bound settings' JSON up to the value of `tolerance`, which sorts last."""
        bound_settings = {
            "models": {model: identities[model] for model in self.get_model_names()},
            "tiers": [tier.model_dump(mode="json", exclude_none=True) for tier in self.tiers],
            "compare": self.audit.compare.model_dump(mode="json", exclude_none=True),
            "labels": [self.reference_models, self.judge_model, JUDGE_PROMPT_FORMAT_1],
            "tolerance": None,
            "groups": sorted(self.groups),
        }
        return json.dumps(bound_settings, sort_keys=True).removesuffix("null}").encode()

    def replace_signals(self, signals: Mapping[str, dict[str, Any]]) -> Self:
        """Return a copy with the signals of the tiers in `signals` replaced."""
        if not signals:
            return self
        tiers = tuple(
            tier.model_copy(update={"signal": read_gate_settings(signals[tier.model])})
            if tier.model in signals
            else tier
            for tier in self.tiers
        )
        return self.model_copy(update={"tiers": tiers})

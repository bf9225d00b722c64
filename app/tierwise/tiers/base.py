"""The interface of a tier, and the parser of the settings that define one."""

from typing import Annotated, Any, Protocol

from msgspec import Struct
from pydantic import BeforeValidator, SerializeAsAny

from tierwise.core.commands import Call, Flow, Outcome
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.features.classification import TextClassifier
from tierwise.signals.base import DECIDER, CompositeSignal, Signal, get_signal_type, read_signal
from tierwise.signals.classifier import Classifier
from tierwise.tiers.decider import Decider

# The value of a `signal` key in configurations, certificates and plans. For the decider, which
# needs no signal, that key holds its options and fitted models.
GateSettings = Signal | Decider


class Draft(Struct, frozen=True):
    call: Call  # as sent, with any changes made for the signal
    outcome: Outcome
    abstention: Score | None = None  # the reason, if the tier declined to respond
    score: Score | None = None  # set by a tier that computes its own confidence


class Tier(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_local(self) -> bool:
        """Whether it responds in this process, with no upstream, price or prompt cache."""

    @property
    def requires_logprobs(self) -> bool:
        """Whether its drafts can be scored only with logprobs."""

    def generate_draft(self, call: Call, threshold: float | None) -> Flow[Draft]: ...


def find_classifier(signal: GateSettings | None) -> TextClassifier | None:
    """Return the classifier that `signal` or one of its members holds."""
    if isinstance(signal, Decider):
        return signal.classifier
    if isinstance(signal, CompositeSignal):
        return next(filter(None, map(find_classifier, signal.members)), None)
    return signal.fit.classifier if isinstance(signal, Classifier) and signal.fit else None


def is_training_input(signal: GateSettings | None, request: Request) -> bool:
    classifier = find_classifier(signal)
    return classifier is not None and classifier.is_training_input(request)


def read_gate_settings(value: Any) -> Any:
    if isinstance(value, Decider):
        return value
    if get_signal_type(value) == DECIDER:
        return Decider.model_validate({"type": value} if isinstance(value, str) else value)
    return read_signal(value)


AnyGateSettings = Annotated[SerializeAsAny[GateSettings], BeforeValidator(read_gate_settings)]

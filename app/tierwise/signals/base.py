"""The base classes of signals, and the parser of their settings."""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, SerializeAsAny, model_validator

from tierwise.core.commands import Call, Flow, Outcome
from tierwise.core.decision import Score
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.core.settings import Settings, lowercase_keys

# Each sibling module is a signal, and defines a class with the module's name in CamelCase.
SIGNAL_NAMES = tuple(
    module.name for module in iter_modules([str(Path(__file__).parent)]) if module.name != "base"
)

# The reserved name of the local tier, and the `type` of its settings.
DECIDER = "decider"


class GateOptions(Settings):
    """The base of a `signal` key's value. Its fields are serialized in gate files."""

    type: str

    def requires_logprobs(self) -> bool:
        """Return whether a draft without logprobs cannot be scored."""
        return False

    def get_model_names(self) -> frozenset[str]:
        """Return the other configured models that it calls."""
        return frozenset()

    def runs_code(self) -> bool:
        """Return whether it needs a sandbox."""
        return False

    def get_untrained_reason(self) -> str | None:
        """Return what must be configured or fitted before it can score, or None."""
        return None


class Signal(GateOptions):
    """Scores a model tier's response."""

    is_local: ClassVar[Literal[False]] = False

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        """Request what scoring needs. If `threshold` is None, the draft must not be truncated."""
        return call

    def generate_draft(self, call: Call) -> Flow[Outcome]:
        """Make the calls that produce the draft; a vote overrides this to draw several samples."""
        outcome: Outcome = yield call
        return outcome

    def score_response(self, request: Request, response: ModelResponse) -> Score:
        """Score a valid draft from its content alone."""
        raise NotImplementedError

    def assess_draft(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[Score, ModelResponse]]:
        """Return a valid draft's score, and the response to serve if it is accepted.

        `call` produced the draft, and `request` is what the client sent. A signal that makes
        further calls or edits the response overrides this instead of `score_response`.
        """
        return self.score_response(request, response), response
        yield

    def get_scored_token_limit(self) -> int | None:
        """Return how many leading tokens of a draft it reads, or None for all."""
        return None


def get_signal_type(value: Any) -> str | None:
    """Return the lower-case `type` of an unparsed `signal` value."""
    if isinstance(value, dict):
        return str(lowercase_keys(value, ["type"]).get("type")).lower()
    return value.lower() if isinstance(value, str) else None


def read_signal(value: Any) -> Any:
    if isinstance(value, Signal):
        return value
    name = get_signal_type(value)
    if name not in SIGNAL_NAMES:
        raise ValueError(
            f"write one of {', '.join(SIGNAL_NAMES)}, as a name or as {{type: NAME, ...}}"
        )
    signal_class = getattr(import_module(f"{__package__}.{name}"), name.title().replace("_", ""))
    return signal_class.model_validate({"type": value} if isinstance(value, str) else value)


AnySignal = Annotated[SerializeAsAny[Signal], BeforeValidator(read_signal)]


class CompositeSignal(Signal):
    @property
    def members(self) -> tuple[Signal, ...]:
        raise NotImplementedError

    @model_validator(mode="after")
    def _validate_members(self) -> Self:
        for member in self.members:
            if untrained_reason := member.get_untrained_reason():
                raise ValueError(
                    f"`{member.type}` cannot feed `{self.type}` yet: {untrained_reason}"
                )
        generator_names = [f"`{member.type}`" for member in self.members if overrides_draft(member)]
        if len(generator_names) > 1:
            raise ValueError(f"{' and '.join(generator_names)} each choose the draft: keep one")
        return self

    def get_model_names(self) -> frozenset[str]:
        return frozenset[str]().union(*(member.get_model_names() for member in self.members))

    def runs_code(self) -> bool:
        return any(member.runs_code() for member in self.members)

    def prepare_call(self, call: Call, threshold: float | None) -> Call:
        for member in self.members:
            call = member.prepare_call(call, None)
        return call

    def generate_draft(self, call: Call) -> Flow[Outcome]:
        generator = next(filter(overrides_draft, self.members), None)
        return generator.generate_draft(call) if generator else super().generate_draft(call)

    def assess_members(
        self, call: Call, request: Request, response: ModelResponse
    ) -> Flow[tuple[list[Score], ModelResponse]]:
        """Return the members' scores up to the first veto, and the response with their edits."""
        scores = []
        for member in self.members:
            score, response = yield from member.assess_draft(call, request, response)
            scores.append(score)
            if score.veto:
                break
        return scores, response


def overrides_draft(signal: Signal) -> bool:
    if isinstance(signal, CompositeSignal):
        return any(map(overrides_draft, signal.members))
    return type(signal).generate_draft is not Signal.generate_draft

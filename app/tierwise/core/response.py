"""A model's response: its raw body, and the parsed fields that decisions read."""

from typing import Literal

from msgspec import Struct

from tierwise.core.request import DialectName

# `abstained` comes only from the decider, which gives its reason as the refusal.
FinishReason = Literal["stop", "tool_calls", "length", "content_filter", "unknown", "abstained"]

# Servers mark an impossible token with -9999 or the lowest float; one would dominate a mean.
LOGPROB_FLOOR = -30.0

SERVICE_TIERS = frozenset({"flex", "priority", "fast", "ultrafast"})


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str  # JSON text, as the model wrote it
    id: str = ""

    @property
    def call_text(self) -> str:
        return f"{self.name}({self.arguments})"


class Usage(Struct, frozen=True, omit_defaults=True):
    """`prompt` includes `cached` and `cache_written`; `completion` includes `reasoning`."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    cache_written: int = 0
    reasoning: int = 0
    estimated: bool = False
    service_tier: str = ""  # as billed: one of SERVICE_TIERS, or "" for the standard tier
    speed: str = ""  # "fast", or "" for the standard speed
    cache_written_1h: int = 0  # these two are included in `cache_written`
    cache_written_12h: int = 0
    audio_prompt: int = 0  # included in `prompt`
    audio_completion: int = 0  # included in `completion`
    web_searches: int = 0
    file_searches: int = 0
    # Where the counts above omit some billed tokens: every billed sampling pass.
    iterations: tuple[Usage, ...] = ()
    model: str = ""  # of an iteration, if it names one


def parse_service_tier(value: object) -> str:
    """Return `value` if it names a tier with its own price, and "" otherwise."""
    tier = value.lower() if isinstance(value, str) else ""
    return tier if tier in SERVICE_TIERS else ""


class VoteTally(Struct, frozen=True):
    """The distribution of a vote's samples."""

    votes: tuple[int, ...] = ()  # the count of each distinct result, in descending order
    drawn: int = 0  # the sample count, including samples without a result


class ModelResponse(Struct, frozen=True, omit_defaults=True):
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    refusal: str | None = None
    finish: FinishReason = "stop"
    logprobs: tuple[float, ...] | None = None  # one per token, no lower than LOGPROB_FLOOR
    usage: Usage = Usage()
    model: str = ""
    # With `n` above 1, the choices after the first.
    others: tuple[ModelResponse, ...] = ()
    tally: VoteTally | None = None  # of the vote that chose it
    # None for a generated or edited response, which is serialized from the fields above.
    body: bytes | None = None
    dialect: DialectName = "chat"
    reasoning: str = ""
    seal: str = ""  # the reasoning in the form that its issuer requires; see dialects.provenance
    partial: bool = False  # only the first tokens of a draft
    issuer: str = ""  # set where the client's copy must be marked with it
    finish_inferred: bool = False  # the body was complete, but had no finish reason

    @property
    def is_empty(self) -> bool:
        return not self.tool_calls and (not self.text or self.text.isspace())

    @property
    def mean_logprob(self) -> float | None:
        return sum(self.logprobs) / len(self.logprobs) if self.logprobs else None

    @property
    def token_count(self) -> int:
        """The token count of this choice, excluding `others`."""
        if self.logprobs and (self.usage.estimated or self.others or not self.usage.completion):
            return len(self.logprobs)
        return self.usage.completion // (1 + len(self.others))

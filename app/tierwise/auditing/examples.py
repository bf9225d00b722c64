"""Assembles a training example, for audits and for recorded traces alike."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from tierwise.comparison.classes import compute_response_class
from tierwise.core.audit_records import DraftExample, TrainingExample
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.features.extraction import extract_prompt_features
from tierwise.workloads.content import compute_content_hash
from tierwise.workloads.template import Template


class GradedDraft(Struct, frozen=True):
    example: DraftExample
    response: ModelResponse | None = None  # the one that `example.verdict` concerns


def hash_request_content(request: Request, template: Template | None = None) -> int:
    """Return a value for `TrainingExample.content_hash` that fits a signed 64-bit integer."""
    return int(compute_content_hash(request, template) or "0", 16) >> 1


def build_training_example(
    request: Request,
    drafts: Mapping[str, GradedDraft],
    reference: ModelResponse | None,
    *,
    group: str,
    last_usd: float | None,
    content_hash: int | None,
) -> TrainingExample:
    """`drafts` is keyed by tier. The example holds no text."""
    examples = tuple(
        replace(draft.example, response_class=compute_response_class(request, draft.response))
        for draft in drafts.values()
    )
    return TrainingExample(
        extract_prompt_features(request),
        examples,
        group,
        last_usd,
        tiers=tuple(drafts),
        content_hash=content_hash,
        reference_class=compute_response_class(request, reference),
    )

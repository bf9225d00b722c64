"""A route whose local classifier answers one workload, under a simulated certificate."""

import random
import string
from typing import Any

import msgspec

from benchmarks.hop import BenchmarkError
from benchmarks.hop.workloads import STRONG, Workload
from tierwise.config.schema import Config
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.routing.certificate import UNGROUPED, Certificate, CertifiedThresholds, FittedGate
from tierwise.signals.base import DECIDER
from tierwise.tiers.decider import Decider
from tierwise.training.classifier import fit_classifier

_CLASS_COUNT, _EXAMPLES_PER_CLASS = 10, 40


def build_local_route(models: dict[str, Any], workload: Workload) -> dict[str, Any]:
    """The certificate is constructed, not earned: only the CPU time of serving is measured."""
    classifier = fit_classifier(_generate_examples(workload))
    if classifier is None:
        raise BenchmarkError("no classifier could be fitted for the `local` case")
    route = {"tiers": [DECIDER, STRONG]}
    config = Config.model_validate({"models": models, "routes": {"local": route}})
    certificate = Certificate(
        binding=config.compute_binding(config.routes["local"]),
        gates={DECIDER: FittedGate(Decider(classifier=classifier).model_dump(mode="json"))},
        groups={UNGROUPED: CertifiedThresholds({DECIDER: 0.5}, labels=1000, disagreements=0)},
        share=1,
        saving=0.9,
    )
    return route | {"certificate": msgspec.json.decode(msgspec.json.encode(certificate))}


def _generate_examples(workload: Workload) -> list[tuple[Request, ModelResponse]]:
    """Every prompt has the workload's words, shuffled. Each other class adds its own keywords."""
    rng, prompt_words = random.Random(0), workload.build_prompt().split()
    keywords_by_class: dict[str, list[str]] = {"".join(workload.build_response_tokens()): []}
    for letter in string.ascii_lowercase[: _CLASS_COUNT - 1]:
        keywords = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(10)]
        keywords_by_class[f"class_{letter}"] = keywords
    examples = []
    for _ in range(_EXAMPLES_PER_CLASS):
        for response_text, keywords in keywords_by_class.items():
            words = prompt_words + keywords
            prompt = " ".join(rng.sample(words, len(words)))
            request = Request.from_messages([{"role": "user", "content": prompt}])
            examples.append((request, ModelResponse(response_text)))
    return examples

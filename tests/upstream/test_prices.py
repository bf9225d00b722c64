"""ModelPricing against the genai-prices calculator, configured prices, and catalog lookup."""

import random
import subprocess
import sys

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from tierwise.config.models import Model
from tierwise.config.presets import load_presets
from tierwise.core.errors import UsageError
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse, Usage
from tierwise.upstream.prices import ModelPricing
from tierwise.upstream.usage import resolve_usage

PUBLIC_URL = "https://gateway.example.com/v1"


def build_pricing(model, **settings):
    return ModelPricing(
        "large", Model.model_validate({"model": model, "url": PUBLIC_URL, **settings})
    )


def generate_usage(rng):
    """Return one random usage twice: as ours and as the calculator's."""

    def draw_count(maximum):
        return rng.choice([0, rng.randint(0, maximum)])

    scale = rng.choice([1000, 200_000])
    cached, written, written_1h, audio_prompt = (draw_count(scale) for _ in range(4))
    reasoning, audio_completion = draw_count(2000), draw_count(2000)
    usage = Usage(
        prompt=rng.randint(1, scale) + cached + written + written_1h + audio_prompt,
        completion=rng.randint(0, 2000) + reasoning + audio_completion,
        cached=cached,
        cache_written=written + written_1h,
        reasoning=reasoning,
        service_tier=rng.choice(["", "flex", "priority", "fast", "ultrafast"]),
        speed=rng.choice(["", "fast"]),
        cache_written_1h=written_1h,
        audio_prompt=audio_prompt,
        audio_completion=audio_completion,
        web_searches=draw_count(9),
        file_searches=draw_count(9),
    )
    return usage, genai_prices.Usage(
        input_tokens=usage.prompt,
        output_tokens=usage.completion,
        cache_read_tokens=cached,
        cache_write_tokens=usage.cache_written,
        cache_write_1h_tokens=written_1h,
        output_reasoning_tokens=reasoning,
        input_audio_tokens=audio_prompt,
        output_audio_tokens=audio_completion,
        cache_audio_read_tokens=0,
        web_searches=usage.web_searches,
        storage_searches=usage.file_searches,
    )


@pytest.mark.parametrize(
    "provider", [name for name, p in load_presets().items() if p.get("prices")]
)
def test_cost_equals_catalog_calculator(provider):
    rng, snapshot = random.Random(provider), get_snapshot()
    provider_id = load_presets()[provider]["prices"]
    entry = snapshot.find_provider(None, provider_id, None)
    names = [p + info.id for info in entry.models for p in ("", "accounts/fireworks/models/")]
    model_ids = [name for name in names if entry.find_model(name)]
    if entry.fallback_model_providers and "openai" in entry.fallback_model_providers:
        model_ids.append("gpt-6.2-sol")
    assert model_ids
    for model_id in model_ids:
        pricing = build_pricing(model_id, provider=provider)
        for _ in range(max(2, 600 // len(model_ids))):
            usage, reference = generate_usage(rng)
            context = {"service_tier": usage.service_tier or "default", "speed": usage.speed}
            expected = genai_prices.calc_price(
                reference, model_id, provider_id=provider_id, price_context=context
            )
            assert pricing.compute_cost(usage) == pytest.approx(float(expected.total_price)), (
                model_id,
                usage,
            )


@pytest.mark.parametrize(
    ("extra_prices", "details", "expected_usd"),
    [
        ({}, {}, 5),
        ({}, {"service_tier": "priority"}, 10),
        ({}, {"service_tier": "flex"}, 2.5),
        ({}, {"speed": "fast"}, 10),
        ({}, {"web_searches": 5, "file_searches": 4}, 5.06),
        ({}, {"cache_written": 10**6, "cache_written_12h": 10**6}, 6),
        ({"cache_write_1h": 3}, {"cache_written": 10**6, "cache_written_1h": 10**6}, 7),
        ({"audio_input": 11, "audio_output": 14}, {"audio_prompt": 10**5}, 6),
        ({"audio_input": 11, "audio_output": 14}, {"audio_completion": 10**5}, 6),
        ({"input": 0, "output": 0}, {"service_tier": "priority", "web_searches": 5}, 0),
    ],
)
def test_configured_price_scales_from_standard_tier(extra_prices, details, expected_usd):
    pricing = build_pricing("custom", price={"input": 1, "output": 4} | extra_prices)
    assert pricing.compute_cost(Usage(10**6, 10**6, **details)) == pytest.approx(expected_usd)


def test_call_without_tokens_has_no_request_fee():
    pricing = build_pricing("sonar", url="https://api.perplexity.ai")
    assert pricing.compute_cost(Usage()) == 0
    assert pricing.compute_cost(Usage(1)) > 0.001


@pytest.mark.parametrize(
    ("provider", "alias", "listed_id"),
    [
        ("gemini", "models/gemini-2.5-flash", "gemini-2.5-flash"),
        ("openrouter", "openai/gpt-4o:nitro", "openai/gpt-4o"),
        ("openrouter", "openai/gpt-4o:floor", "openai/gpt-4o"),
        ("openai", "ft:gpt-4o-2024-08-06:acme:support:a1", "ft:gpt-4o-2024-08-06"),
    ],
)
def test_alias_resolves_to_listed_price(provider, alias, listed_id):
    expected = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000, output_tokens=100),
        listed_id,
        provider_id=load_presets()[provider]["prices"],
    )
    cost_usd = build_pricing(alias, provider=provider).compute_cost(Usage(1000, 100))
    assert cost_usd == pytest.approx(float(expected.total_price))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("ft:gpt-4.1-mini-2025-04-14:acme::a1", {"provider": "openai"}),
        ("gpt-4.1-mini-2025-04-14.ft-a1", {"provider": "azure"}),
        ("openai/gpt-4o:online", {"provider": "openrouter"}),
        ("deepseek-r1:8b", {}),
        ("deepseek-r1:8b", {"provider": "deepseek", "url": "http://localhost:11434/v1"}),
        *[
            ("deepseek-chat", {"url": f"http://{host}:8000/v1"})
            for host in (
                *("localhost", "127.0.0.1", "[::1]", "10.1.2.3", "192.168.0.9", "100.64.0.1"),
                *("vllm", "host.docker.internal", "llm.ml.svc.cluster.local"),
            )
        ],
    ],
)
def test_unlisted_variant_or_private_model_requires_price(model, settings):
    with pytest.raises(UsageError, match=r"models\.large\.price: no price is known"):
        build_pricing(model, **settings)


def test_invalid_detail_counts_are_not_billed():
    usage = Usage(100, 10, web_searches=10**9, file_searches=-1, iterations=(Usage(10**30, 5),))
    validated = resolve_usage(Request.from_messages([]), ModelResponse("4", usage=usage))
    assert validated == Usage(100, 10, estimated=True, iterations=(Usage(0, 5),))


def test_interrupted_call_is_estimated_at_requested_tier():
    request = Request.from_messages([{"role": "user", "content": "Hi"}], service_tier="priority")
    interrupted = ModelResponse("It is", finish="unknown", usage=Usage(estimated=True))
    assert resolve_usage(request, interrupted).service_tier == "priority"


def test_configured_price_does_not_import_catalog():
    script = """
import sys
from tierwise.config.models import Model
from tierwise.upstream.prices import ModelPricing
model = Model(provider="openai", model="m", price={"input": 1, "output": 1})
ModelPricing("m", model).get_rates()
print("genai_prices" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"

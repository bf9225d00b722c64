import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from tierwise.config.load import ConfigSource
from tierwise.config.presets import load_presets
from tierwise.core.errors import UsageError
from tierwise.core.response import Usage
from tierwise.dialects.privacy import PRIVACY_FIELDS
from tierwise.upstream.prices import ModelPricing

VALID_CONFIG = """\
models:
  small:
    url: http://localhost:11434/v1
    model: qwen2.5:1.5b
    price: {input: 0.02, output: 0.02}
  large:
    provider: openai
    model: gpt-4.1
routes:
  auto:
    tiers: [small, large]
    tolerance: 0.05
"""


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    monkeypatch.delenv("TIERWISE_DATABASE", raising=False)

    def write_and_load(content):
        file = tmp_path / "tierwise.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ConfigSource(file).load_config()

    return write_and_load


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("tolerance: 0.05", "tolerance: 5", ":12: routes.auto.tolerance: 5 is not allowed"),
        ("tolerance: 0.05", "tolerance: 0,05", "0.05 for 5%"),
        ("tolerance: 0.05", "tolerance: yes", "write a number"),
        ("tolerance: 0.05", "tolerence: 0.05", "did you mean `tolerance`?"),
        ("tolerance: 0.05", "audit: {rate: 0}", "routes.auto.audit.rate: 0 is not allowed"),
        ("tolerance: 0.05", "audit: {judge: huge}", "'huge' is not a key of `models`"),
        ("tolerance: 0.05", "tiers: [large]", ":12: `tiers` is given twice"),
        ("[small, large]", "[smal, large]", "did you mean 'small'?"),
        ("[small, large]", "[small, large", "not valid YAML"),
        ("[small, large]", "[{model: small, threshold: 0.5}, large]", "needs a `signal`"),
        ("[small,", "[{model: small, signal: free_gate, threshold: 0.5},", "add `pin:`"),
        ("[small,", "[{model: small, signal: vibes},", "'vibes' is not allowed: write one of"),
        (" large]", " {model: large, signal: logprob}]", "the last tier, `large`, always serves"),
        ("[small,", "[{model: small, signal: {type: stencil, prose: vote}},", "name another"),
        ("provider: openai", "provider: closedai", "write one of openai, azure"),
        ("provider: openai", "provider: azure", "models.large.url: this key is required"),
        ("http://localhost", "localhost", "write a base URL"),
        ("input: 0.02", "input: -1", "models.small.price.input: -1 is not allowed"),
        ("  auto:", "  large:", "also a key of `models`"),
    ],
)
def test_validation_error_names_cause_and_fix(load_config, old, new, expected_message):
    with pytest.raises(UsageError) as raised:
        load_config(VALID_CONFIG.replace(old, new))
    assert expected_message in str(raised.value)


@pytest.mark.parametrize(
    "line", ["api_key: sk-hunter2", "key_env: sk-hunter2", "url: http://me:hunter2@localhost/v1"]
)
def test_validation_error_omits_secret(load_config, line):
    with pytest.raises(UsageError, match="key_env") as raised:
        load_config(VALID_CONFIG.replace("model: gpt-4.1", f"model: gpt-4.1\n    {line}"))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONFIG.encode("utf-8-sig"),
        VALID_CONFIG.encode("utf-16"),
        VALID_CONFIG.replace("\n", "\r\n\r\n").encode(),
    ],
    ids=["bom", "utf-16", "crlf"],
)
def test_load_accepts_bom_utf16_and_crlf(load_config, content):
    assert load_config(content) == load_config(VALID_CONFIG)


def test_load_rejects_exponential_alias_expansion(load_config):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 12)]
    with pytest.raises(UsageError, match="expands to more than"):
        load_config("\n".join(["l0: &l0 x", *levels]))


def test_database_defaults_to_config_directory_unless_overridden(
    load_config, tmp_path, monkeypatch
):
    assert load_config(VALID_CONFIG).database == f"sqlite:///{tmp_path}/tierwise.db"
    monkeypatch.setenv("TIERWISE_DATABASE", "postgresql://db/tierwise")
    assert load_config(VALID_CONFIG).database == "postgresql://db/tierwise"


@pytest.mark.parametrize("provider", load_presets())
def test_preset_loads_and_names_catalog_provider(load_config, provider):

    text = VALID_CONFIG.replace(
        "provider: openai", f"provider: {provider}\n    url: http://localhost/v1"
    )
    model = load_config(text).models["large"]
    assert model.target.model == "gpt-4.1"
    assert set(model.privacy_fields) <= PRIVACY_FIELDS.keys()
    assert model.preset.get("prices") in {None, *(p.id for p in get_snapshot().providers)}


@pytest.mark.parametrize(
    ("provider", "provider_id", "name", "prompt"),
    [
        ("openai", "openai", "gpt-4.1", 1000),
        ("anthropic", "anthropic", "claude-haiku-4-5", 1000),
        ("gemini", "google", "gemini-2.5-pro", 1000),
        ("gemini", "google", "gemini-2.5-pro", 300_000),
    ],
)
def test_loaded_model_cost_equals_catalog_calculator(
    load_config, provider, provider_id, name, prompt
):

    model = load_config(VALID_CONFIG.replace("openai", provider).replace("gpt-4.1", name)).models[
        "large"
    ]
    usage = genai_prices.Usage(input_tokens=prompt, cache_read_tokens=900, output_tokens=50)
    expected = genai_prices.calc_price(usage, name, provider_id=provider_id).total_price
    assert ModelPricing("large", model).compute_cost(Usage(prompt, 50, 900)) == pytest.approx(
        float(expected)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("simulated: !!bool x", "tag"),
        ("simulated: !!timestamp x", "tag"),
        ("simulated: !!int ''", "tag"),
        ("? [a]\n: b", "plain name"),
    ],
)
def test_load_rejects_invalid_yaml_tags_and_keys(tmp_path, text, cause):
    (file := tmp_path / "tierwise.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        ConfigSource(file).load_config()

import pytest

from tierwise.config.gate_file import write_gate_file
from tierwise.config.load import ConfigSource
from tierwise.core.errors import UsageError

CONFIG_TEMPLATE = """\
<models>:
  Small: {<provider>: ollama, <model>: Qwen, <url>: "http://localhost:1/v1"}
  Type: {<provider>: openai, <model>: gpt-4.1}
  Large: {<provider>: openai, <model>: gpt-4.1, <price>: {<input>: 1, <output>: 2}}
<routes>:
  Auto:
    <mode>: <observe>
    <tiers>:
      - {<model>: Small, <signal>: <logprob>, <threshold>: 0.9}
      - {<model>: Type, <signal>: {<type>: <free_gate>, <file>: Gate.json}}
      - Large
"""


def load_config_text(directory, text):
    write_gate_file(directory / "Gate.json", signal={"type": "free_gate", "pin": "olmo-2-1b"})
    (directory / "tierwise.yaml").write_text(text)
    return ConfigSource(directory / "tierwise.yaml").load_config()


def render_config(convert_case):
    first, *rest = CONFIG_TEMPLATE.split("<")
    return first + "".join(
        convert_case(word) + after for word, after in (p.split(">") for p in rest)
    )


@pytest.mark.parametrize("convert_case", [str.upper, str.title])
def test_config_keys_ignore_case_and_names_preserve_case(tmp_path, convert_case):
    config = load_config_text(tmp_path, render_config(convert_case))
    assert config == load_config_text(tmp_path, render_config(str.lower))
    assert list(config.models) == ["Small", "Type", "Large"]
    assert config.routes["Auto"].tiers[1].signal.pin == "olmo-2-1b"


def test_config_rejects_keys_that_differ_only_in_case(tmp_path):
    with pytest.raises(UsageError, match="MODE"):
        load_config_text(tmp_path, render_config(str.lower) + "    MODE: bypass\n")

import json
import socket

from tests.support.programs import find_free_port
from tests.support.proxy import Proxy, run_tierwise, write_config
from tests.support.scripted import ScriptedFailure, ScriptedResponse
from tierwise.config.load import ConfigSource


def test_invalid_config_exits_2_and_creates_no_files(configured, tmp_path):
    write_config(tmp_path, configured({"tolerance": "5%"}))
    result = run_tierwise("serve", cwd=tmp_path)
    assert result.returncode == 2
    assert "routes.auto.tolerance: '5%' is not allowed: write a plain decimal" in result.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["tierwise.yaml"]


def test_unknown_price_or_unset_key_stops_startup(configured, tmp_path):
    config = configured()
    del config["models"]["small"]["price"]
    write_config(tmp_path, config)
    result = run_tierwise("serve", cwd=tmp_path)
    assert (result.returncode, "models.small.price" in result.stderr) == (2, True)
    result = run_tierwise(
        "serve", "--tier", "openai/gpt-4.1-mini", "--tier", "openai/gpt-4.1", cwd=tmp_path
    )
    assert (result.returncode, "OPENAI_API_KEY is not set" in result.stderr) == (2, True)


def test_keyless_serve_rejects_non_loopback_host(configured, tmp_path):
    write_config(tmp_path, configured())
    result = run_tierwise("serve", "--host", "0.0.0.0", "--port", find_free_port(), cwd=tmp_path)
    assert (result.returncode, "TIERWISE_API_KEY" in result.stderr) == (2, True)


def test_port_in_use_is_reported(configured, tmp_path):
    write_config(tmp_path, configured())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_tierwise("serve", "--port", listener.getsockname()[1], cwd=tmp_path)
    assert (result.returncode, "already in use" in result.stderr) == (1, True)


def test_tier_options_need_no_config_file(tmp_path):
    tiers = ("--tier", "openai/gpt-4.1-mini", "--tier", "openai/gpt-4.1")
    with Proxy(tmp_path, None, *tiers, OPENAI_API_KEY="never used") as proxy:
        assert next(model.id for model in proxy.openai.models.list()) == "auto"
    status = json.loads(run_tierwise("status", "--json", cwd=tmp_path).stdout)
    assert status["routes"]["auto"]["state"] == "learning"


def test_init_writes_valid_config_and_does_not_overwrite(tmp_path):
    assert run_tierwise("init", cwd=tmp_path).returncode == 0
    config = ConfigSource(tmp_path / "tierwise.yaml").load_config()
    assert [tier.model for tier in config.routes["auto"].tiers] == [
        "decider",
        "gpt-6-luna",
        "gpt-6.2-sol",
    ]
    second_result = run_tierwise("init", "--tier", "groq/other", cwd=tmp_path)
    assert (second_result.returncode, "exists" in second_result.stderr) == (2, True)
    assert ConfigSource(tmp_path / "tierwise.yaml").load_config() == config


def test_check_probes_each_model(configured, upstream, tmp_path):
    config = configured()
    write_config(tmp_path, config)
    result = run_tierwise("check", cwd=tmp_path)
    assert (result.returncode, result.stdout.count("logprobs returned")) == (0, 2)

    upstream.set_script("small", ScriptedResponse(logprob=None))
    upstream.set_script("large", ScriptedFailure(401))
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}/v1"
        config["models"]["absent"] = upstream.build_model("absent") | {"url": url}
        write_config(tmp_path, config)
        result = run_tierwise("check", cwd=tmp_path)
    assert result.returncode == 1
    for expected_text in ("small returns no logprobs", "is not accepted", "absent: not reachable"):
        assert expected_text in result.stdout

import yaml

from tests.support.proxy import run_tierwise, write_config


def test_check_passes_on_the_written_routes(upstream, tmp_path):
    upstream.reset()
    assert run_tierwise("init", cwd=tmp_path).returncode == 0
    config = yaml.safe_load((tmp_path / "tierwise.yaml").read_text())
    first_tier, cheap, last = config["routes"]["auto"]["tiers"]
    assert first_tier == "decider"
    config["models"] = {
        cheap: upstream.build_model("small", 0.1),
        last: upstream.build_model("large", 2),
    }
    write_config(tmp_path, config)
    result = run_tierwise("check", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr

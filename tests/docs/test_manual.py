"""The manual's configurations load, its commands and links exist, and its example runs."""

import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from tests.support.proxy import Proxy, build_gated_route
from tierwise import signals
from tierwise.cli import COMMANDS, build_application
from tierwise.comparison.settings import ComparisonSettings
from tierwise.config.load import ConfigSource
from tierwise.config.models import Model
from tierwise.config.presets import load_presets
from tierwise.config.schema import CacheSettings, Config, LimitSettings, RetentionSettings
from tierwise.core.decision import AttemptReason
from tierwise.routing.route import AuditSettings, Route, TierSettings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def generate_configurations():
    for page in PAGES:
        for index, text in enumerate(find_code_blocks(page, "yaml"), 1):
            # Those that name a fitted file are run by the lab's tests, which make one.
            if "models" in yaml.safe_load(text) and ".json" not in text:
                yield pytest.param(text, id=f"{page.name}-{index}")


@pytest.mark.parametrize("text", list(generate_configurations()))
def test_example_configuration_loads(text, tmp_path):
    (tmp_path / "tierwise.yaml").write_text(text)
    assert ConfigSource(tmp_path / "tierwise.yaml").load_config().models


def test_reference_documents_every_key_and_provider():
    documented_names = set(re.findall(r"[\w-]+", (ROOT / "docs" / "configuration.md").read_text()))
    sections = (Config, LimitSettings, RetentionSettings, Model, Route, AuditSettings, TierSettings)
    keys = {key for section in sections for key in section.model_fields}
    assert (keys | {name.partition(".")[0] for name in load_presets()}) - documented_names == set()


def find_source_matches(pattern):
    """Return the matches of `pattern` in the package, the deployment files and the benchmarks."""
    paths = [ROOT / "docker-compose.yml", ROOT / "CHANGELOG.md"]
    for directory in ("app", "deploy", "benchmarks"):
        paths += (ROOT / directory).rglob("*")
    suffixes = {".py", ".js", ".html", ".md", ".json", ".yml", ".yaml"}
    texts = (path.read_text() for path in paths if path.suffix in suffixes)
    return {match for text in texts for match in re.findall(pattern, text)}


def list_signal_names():
    return {module.name for module in pkgutil.iter_modules(signals.__path__)} - {"base"}


@pytest.mark.parametrize(
    ("page_name", "list_names"),
    [
        ("configuration.md", lambda: {name.rstrip("_") for name in COMMANDS}),
        ("api.md", lambda: {reason.value for reason in AttemptReason}),
        ("api.md", lambda: find_source_matches(r"x-tierwise-[a-z][a-z-]*")),
        ("signals.md", list_signal_names),
        ("guarantee.md", lambda: set(ComparisonSettings.model_fields)),
        ("deploy.md", lambda: set(CacheSettings.model_fields) - {"routes"}),
    ],
    ids=["commands", "reasons", "headers", "signals", "comparison", "cache"],
)
def test_page_documents_every_name(page_name, list_names):
    names, text = list_names(), (ROOT / "docs" / page_name).read_text()
    assert names
    assert {name for name in names if f"`{name}`" not in text} == set()


def assert_link_resolves(linked_page, anchor):
    assert linked_page.exists(), linked_page
    if anchor:
        titles = re.findall(r"^#+ (.*)", linked_page.read_text().lower(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


@parametrize_pages
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert_link_resolves(page.parent / target if target else page, anchor)


def test_links_from_source_and_deployment_files_resolve():
    links = find_source_matches(r"(?<![\w/])(docs/[\w/-]+\.md)#?([\w-]*)")
    assert ("docs/paging.md", "runbooks") in links
    for target, anchor in links:
        assert_link_resolves(ROOT / target, anchor)


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@parametrize_pages
def test_documented_commands_and_options_exist(page):
    shell = "\n".join(find_code_blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|bin/)tierwise ([^#|>;&\n]+)", shell, re.MULTILINE)
    for line in lines + re.findall(r"`tierwise ([^`|]+)`", page.read_text()):
        command, words = typer.main.get_command(build_application()), shlex.split(line)
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known_options = {
            name
            for parameter in command.params
            for name in (*parameter.opts, *parameter.secondary_opts)
        }
        used_options = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
        assert used_options <= known_options | {"--help"}, line


def test_readme_client_receives_response(upstream, tmp_path):
    models = {name: upstream.build_model(name) for name in ("small", "large")}
    with Proxy(tmp_path, {"models": models, "routes": {"auto": build_gated_route()}}) as proxy:
        (code,) = find_code_blocks(ROOT / "README.md", "python")
        command = [sys.executable, "-c", code.replace(":8080/", f":{proxy.port}/")]
        assert subprocess.check_output(command, text=True) == "small 4\n"

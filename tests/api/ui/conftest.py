"""One proxy and one browser for all of the dashboard's tests."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.ui.constants import ADMIN_KEY, INJECTION_PROMPT, MARKUP, VERDICT
from tests.support.programs import require_program
from tests.support.proxy import Proxy, build_gated_route, wait_until
from tests.support.scripted import LOW_LOGPROB, ScriptedResponse, ScriptedUpstream

expect.set_options(timeout=60_000)


def _build_essay(question, number):
    words = [f"word{index % 97}" for index in range(int(question.split()[1]))]
    words.insert(len(words) * 3 // 4, f"costs {number} dollars")
    return " ".join(words)


def _build_strong_response(received):
    if received.question.startswith("Essay"):
        return ScriptedResponse(_build_essay(received.question, 1520))
    return ScriptedResponse(f"strong {MARKUP}" if received.question == INJECTION_PROMPT else "4")


def _build_cheap_response(received):
    if received.question == INJECTION_PROMPT:
        return ScriptedResponse(f"cheap {MARKUP}")
    if received.question.startswith("Essay"):
        return ScriptedResponse(_build_essay(received.question, 1250))
    return ScriptedResponse(
        "5" if "slip" in received.question else "4",
        LOW_LOGPROB if "hard" in received.question else -0.1,
    )


@pytest.fixture(scope="package")
def proxy(tmp_path_factory):
    with ScriptedUpstream() as upstream:
        upstream.set_script("small", _build_cheap_response)
        upstream.set_script("large", _build_strong_response)
        upstream.set_script("judge", ScriptedResponse(VERDICT))
        prices = {"small": 0.1, "large": 10, "judge": 0.1}
        audited = build_gated_route(audit={"rate": 1, "judge": "judge"}, on_breach="alert")
        routes = dict.fromkeys(("auto", "team/live", "drifting"), audited)
        config = {
            "simulated": True,
            "models": {name: upstream.build_model(name, price) for name, price in prices.items()},
            "routes": routes
            | {"fresh": {"tiers": ["small", "large"]}, "observed": audited | {"mode": "observe"}},
        }
        keys = {"TIERWISE_API_KEY": "client-key", "TIERWISE_ADMIN_KEY": ADMIN_KEY}
        with Proxy(tmp_path_factory.mktemp("proxy"), config, **keys) as running:
            running.upstream, running.config = upstream, config
            running.injection_request_id = running.post(INJECTION_PROMPT).headers["x-tierwise-id"]
            for question in ("Two and two?", "Two and two again?", "A hard one?"):
                running.post(question)
            running.wait_for_audits(4)
            yield running


@pytest.fixture(scope="module")
def _browser_page(proxy):
    """Playwright owns the thread's event loop, so it starts last and has module scope."""
    executable = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        yield browser.new_context(locale="en-US").new_page()
        browser.close()


@pytest.fixture
def page(_browser_page, proxy):
    """Fail the test if a script throws, the CSP is violated or another origin is requested."""
    errors = []
    listeners = {
        "pageerror": lambda error: errors.append(str(error)),
        "console": lambda m: (
            m.type == "error" and "to load" not in m.text and errors.append(m.text)
        ),
        "request": lambda r: proxy.url in r.url or errors.append(r.url),
    }
    for event, listener in listeners.items():
        _browser_page.on(event, listener)
    _browser_page.set_default_timeout(60_000)
    _browser_page.set_viewport_size({"width": 1200, "height": 800})
    yield _browser_page
    for event, listener in listeners.items():
        _browser_page.remove_listener(event, listener)
    assert errors == []


@pytest.fixture
def open_view(page, proxy):
    def navigate_to_view(view, route="auto", **options):
        if not page.url.startswith(proxy.url):
            page.goto(f"{proxy.url}/ui")
            page.get_by_label("Admin key").fill(ADMIN_KEY)
            page.keyboard.press("Enter")
        page_params = {"view": view, "route": route, **options}
        page.goto(
            f"{proxy.url}/ui#{'&'.join(f'{name}={value}' for name, value in page_params.items())}"
        )
        page.wait_for_selector(f"""main[data-key^='["{view}","{route}"'] > *""")
        return page.locator("main")

    return navigate_to_view


@pytest.fixture
def add_route(proxy):
    """Add or replace a route of the running proxy, by default one that audits every response."""

    def configure_route(name, **settings):
        route = proxy.config["routes"]["auto"] | settings
        proxy.config["routes"][name] = route
        proxy.configure(proxy.config)
        expected = [tier if isinstance(tier, str) else tier["model"] for tier in route["tiers"]]

        def is_loaded():
            routes = proxy.admin.get("/ui/data/routes").json()["routes"]
            return any((entry["name"], entry["tiers"]) == (name, expected) for entry in routes)

        wait_until(is_loaded)

    return configure_route

"""The first page, and the workloads in the other views."""

import re

import pytest
from playwright.sync_api import expect

from tests.api.ui.constants import MARKUP, REASON
from tests.support.proxy import wait_until

ROUTE = "company"
PROMPTS = {
    "sums": f"Add the numbers of the invoice and reply with the total alone. {MARKUP}",
    "counts": "Count the pallets that the warehouse report lists, then give one number only.",
}


@pytest.fixture(scope="module")
def workload_ids(proxy):
    """Return the id of each prompt's workload. The cheap tier is always wrong on `counts`."""
    proxy.config["routes"][ROUTE] = {"tiers": ["small", "large"], "audit": {"judge": "judge"}}
    proxy.configure(proxy.config)
    wait_until(lambda: ROUTE in proxy.admin.get("/admin/status").json()["routes"])
    questions = {"sums": "Describe invoice {}", "counts": "How many in report {}, with a slip?"}
    indexes, ids = iter(range(10_000)), {}

    def send_and_check_examples():
        for _ in range(5):
            for name, prompt in PROMPTS.items():
                messages = [
                    {"role": "system", "content": prompt},
                    {"role": "user", "content": questions[name].format(next(indexes))},
                ]
                response = proxy.post(model=ROUTE, messages=messages)
                ids[name] = response.headers["x-tierwise-workload"]
        workloads = proxy.get_status(ROUTE)["workloads"]
        return len(set(ids.values())) == 2 and all(
            key in workloads and workloads[key]["candidates"][0]["examples"] >= 3
            for key in ids.values()
        )

    wait_until(send_and_check_examples)
    proxy.wait_for_status(lambda status: not status["audits"]["pending"], ROUTE)
    return ids


def get_field(row, title):
    return row.locator(".fields > div").filter(has_text=re.compile(f"^{title}")).locator("dd")


def test_first_page_explains_each_learning_workload(open_view, page, proxy, workload_ids):
    main = open_view("scores", ROUTE)
    page.goto(f"{proxy.url}/ui#route={ROUTE}")
    expect(main.locator(".opening")).to_contain_text("You have 2 prompts.")
    expect(main.locator(".metric").last).to_contain_text("training examples compared")
    status = proxy.get_status(ROUTE)
    workload = status["workloads"][workload_ids["counts"]]
    row = main.locator(f"article[data-key='{workload_ids['counts']}']")
    share = float(get_field(row, "Share of bill").locator("b").inner_text().rstrip("%")) / 100
    expected_share = workload["baseline_usd"] / status["cost_usd"]["top_tier_only"]
    assert share == pytest.approx(expected_share, abs=0.001)
    expect(get_field(row, "Served by").locator("b")).to_have_text("large")
    expect(row.locator(".candidates li")).to_contain_text("its regression is 100%")
    excerpt = main.locator(f"article[data-key='{workload_ids['sums']}'] .excerpt")
    expect(excerpt).to_contain_text("</pre><img src=x")
    assert main.locator("img, script").count() == 0


def test_disagreements_include_drafts_and_filter_by_workload(open_view, workload_ids):
    main = open_view("disagreements", ROUTE, workload=workload_ids["sums"])
    expect(main).to_contain_text("No disagreements")
    main.get_by_label("Workload").select_option(workload_ids["counts"])
    card = main.locator("article").first
    expect(card).to_contain_text("Found while learning")
    expect(card.locator(".side-by-side pre")).to_have_text(["5", "4"])
    expect(card.locator(".reason")).to_have_text("Worse: decided by the number rule")
    card.get_by_role("link", name="Request details").click()
    main.locator(".metric").get_by_role("link", name=workload_ids["counts"]).click()
    expect(main.locator("article.workload")).to_have_attribute("data-key", workload_ids["counts"])


def test_draft_shows_reason_of_judge(open_view, proxy, add_route):
    add_route("essayist", tiers=["small", "large"])

    def send_and_list_cases():
        proxy.post(f"Describe {MARKUP}", "essayist")
        return proxy.admin.get("/ui/data/disagreements?route=essayist").json()["cases"]

    wait_until(send_and_list_cases)
    main = open_view("disagreements", "essayist")
    expect(main.locator(".reason").first).to_have_text(f"Worse: {REASON}")


def test_worse_and_better_have_intervals(open_view, proxy, add_route):
    add_route("mixed")
    for question in ("Two and two?", "Two and two again?", "And again?", "With a slip?"):
        proxy.post(question, "mixed")
    proxy.wait_for_audits(4, "mixed")
    row = open_view("workloads", "mixed").locator("article.workload")
    # The exact binomial intervals of 1 and 0 in 4.
    expect(get_field(row, "Worse")).to_have_text("25%0.63% to 80.6%")
    expect(get_field(row, "Better")).to_have_text("0%0% to 60.2%")

    add_route("symmetric", audit={"rate": 1, "judge": "judge", "metric": "disagreement"})
    proxy.post("With a slip?", "symmetric")
    main = open_view("workloads", "symmetric")
    expect(get_field(main, "Disagreement").locator("b")).to_have_text("100%")
    assert not re.search("regression|better", main.inner_text(), re.IGNORECASE)


def test_200_workloads_list_breach_first_and_fit_mobile_viewport(open_view, page, workload_ids):
    def replicate_workload(intercepted):
        body = intercepted.fetch().json()
        route = next(route for route in body["routes"] if route["name"] == ROUTE)
        workload = route["status"]["workloads"][workload_ids["sums"]]
        route["status"]["workloads"] = {
            f"w{index}": workload | {"name": f"{'x' * 60}{index}", "baseline_usd": 1 / (index + 1)}
            for index in range(200)
        }
        route["explanations"] = {
            f"w{index}": {"state": "breach" if index == 150 else "learning", "sentences": []}
            for index in range(200)
        }
        intercepted.fulfill(json=body)

    page.set_viewport_size({"width": 360, "height": 700})
    page.route("**/data/routes?*", replicate_workload)
    try:
        main = open_view("workloads", ROUTE, reload=1)
        rows = main.locator("article.workload")
        expect(rows).to_have_count(11)
        assert [rows.nth(n).get_attribute("data-key") for n in range(3)] == ["w150", "w0", "w1"]
        main.get_by_role("link", name="Show 189 more").click()
        expect(rows).to_have_count(200)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        main.get_by_role("textbox").fill("X19")
        main.get_by_role("textbox").press("Enter")
        expect(rows).to_have_count(11)
    finally:
        page.unroute_all(behavior="wait")

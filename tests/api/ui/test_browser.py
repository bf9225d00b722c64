import csv
import io
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.api.ui.constants import ADMIN_KEY, INJECTION_PROMPT, MARKUP, REASON, VERDICT
from tests.support.proxy import wait_until
from tests.support.scripted import ScriptedFailure, ScriptedResponse

VIEWS = ("workloads", "overview", "scores", "disagreements", "requests", "labelling", "routes")


def get_metric(main, title):
    return main.locator(".metric").filter(has_text=re.compile(f"^{title}")).locator("strong")


def test_sign_in_requires_admin_key_and_sign_out_clears_it(page, proxy):
    page.goto(f"{proxy.url}/ui/")
    page.evaluate("sessionStorage.clear()")
    page.reload()
    field = page.get_by_label("Admin key")
    for invalid_key in ("client-key", "clé 東京"):
        field.fill(invalid_key)
        with page.expect_response("**/routes?*"):
            field.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("Missing or wrong admin key.")
    field.fill(ADMIN_KEY)
    field.press("Enter")
    expect(page.get_by_role("heading", name="All routes")).to_be_visible()
    assert ADMIN_KEY not in page.url + page.evaluate("JSON.stringify(localStorage)")
    page.get_by_role("button", name="Sign out").click()
    expect(field).to_be_visible()
    page.goto("about:blank")


def test_overview_matches_status_and_supports_keyboard(open_view, page, proxy):
    main = open_view("overview")
    assert proxy.get_status()["served_by"] == {"small": 3, "large": 1}
    expect(get_metric(main, "Served cheaply")).to_have_text("75%")
    expect(get_metric(main, "Regression")).to_have_text("33.3%")
    expect(main).to_contain_text("33.3% worse, 0% better")
    expect(main.locator(".headline")).to_contain_text("do not show that regression is within 5%")
    main.get_by_role("group", name="Regression against").press("End")
    tooltip_pattern = re.compile("Regression33.3%.*Worse33.3%Better0%Audits3")
    expect(main.locator(".tooltip")).to_contain_text(tooltip_pattern)


def test_markup_in_stored_text_is_not_parsed(open_view, page, proxy):
    for view, options in (("disagreements", {}), ("requests", {"id": proxy.injection_request_id})):
        main = open_view(view, **options)
        expect(main.locator("pre")).to_have_text(
            [INJECTION_PROMPT, f"cheap {MARKUP}", f"strong {MARKUP}"]
        )
        expect(main.locator(".reason")).to_have_text(f"The judge: {REASON}")
        expect(main.locator("mark")).to_have_text(["cheap", "strong"])
        assert main.locator("img, script").count() == 0


def test_search_finds_request_by_id(open_view, proxy):
    main = open_view("requests")
    main.locator("tbody tr", has_text="low score").get_by_role("link").click()
    expect(main.locator(".steps")).to_contain_text("It scored 0.0498 against a threshold of 0.8.")
    expect(get_metric(main, "Served by")).to_have_text("large")
    for request_id, expected_text in (
        ("<b>", "No request has that id"),
        (proxy.injection_request_id, "disagree"),
    ):
        main.get_by_label("Request id").fill(request_id)
        main.get_by_label("Request id").press("Enter")
        expect(main).to_contain_text(expected_text)


def test_live_update_preserves_focus(open_view, page, proxy):
    main = open_view("overview", "team/live")
    expect(main).to_contain_text("Waiting for the first request")
    link = main.get_by_role("link", name="Label a blind sheet")
    link.focus()
    proxy.post(model="team/live")
    expect(get_metric(main, "Served cheaply")).to_have_text("100%")
    expect(link).to_be_focused()


def test_incident_appears_in_title_headline_and_chart(open_view, page, proxy):
    for _ in range(19):
        proxy.post("How many, with a slip?", "drifting")
    proxy.wait_for_status(
        lambda status: status["state"] == "breach" and not status["audits"]["pending"], "drifting"
    )
    main = open_view("overview", "drifting")
    expect(main.locator(".headline")).to_contain_text("disagreed with the reference")
    expect(main.locator(".legend").first).to_contain_text("Incident")
    expect(page).to_have_title(re.compile("^Breach"))
    main = open_view("disagreements", "drifting")
    expect(main.locator("article")).to_have_count(10)
    main.get_by_role("link", name="Older").click()
    expect(main.locator("article")).to_have_count(9)


def test_blind_sheet_accepts_keyboard_and_csv_labels(open_view, page, proxy, tmp_path):
    main = open_view("labelling")
    main.get_by_role("button", name="Draw a sheet").click()
    displayed_texts = []
    for labelled_count in range(3):
        expect(get_metric(main, "This sheet")).to_have_text(f"{labelled_count} of 3")
        card = main.locator("section.request")
        displayed_texts.append(card.locator("pre").all_text_contents())
        assert not re.search("small|large|agree|Score|strong", card.inner_text())
        page.keyboard.press("n" if displayed_texts[-1][0] == INJECTION_PROMPT else "y")
    assert [INJECTION_PROMPT, f"cheap {MARKUP}"] in displayed_texts
    expect(main).to_contain_text("This sheet is finished")
    expect(get_metric(main, "True error")).to_have_text("33.3%")

    with page.expect_download() as download:
        main.get_by_role("button", name="Export CSV").click()
    edited = tmp_path / "edited.csv"
    edited.write_text(download.value.path().read_text().replace('"yes"', '"no"') + "x,,,maybe\n")
    main.get_by_label("Import CSV").set_input_files(edited)
    expect(main.get_by_role("alert")).to_contain_text("3 labelled, 0 left blank, 1 refused.Row 5")
    expect(get_metric(main, "True error")).to_have_text("100%")
    assert proxy.get_status()["true_error"]["estimate"] == pytest.approx(1)


@pytest.mark.parametrize("route", ["auto", "fresh"])
def test_views_fit_mobile_viewport_and_show_simulated_banner(open_view, page, route):
    page.set_viewport_size({"width": 360, "height": 700})
    for view in VIEWS:
        main = open_view(view, route)
        expect(page.get_by_text("Simulated data.")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, view
        assert not re.search(r"NaN|undefined|null|\[object", main.inner_text()), view
        if route == "fresh" and view != "routes":
            expect(main.locator(".empty").first).to_be_visible()


def test_theme_follows_system_until_overridden(open_view, page):
    open_view("scores")
    body, light, dark = page.locator("body"), "rgb(246, 247, 249)", "rgb(12, 14, 19)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_label("Use the light theme").click()
    page.reload()
    expect(body).to_have_css("background-color", light)


def test_metrics_are_marked_stale_while_offline(open_view, page):
    main = open_view("overview")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The proxy cannot be reached.")
    expect(get_metric(main, "Served cheaply")).to_have_text("75%")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)


def send_audited_requests(proxy, route, questions):
    request_count = proxy.get_status(route)["requests"] + len(questions)
    responses = [proxy.post(question, route) for question in questions]
    proxy.wait_for_audits(request_count, route)
    return [response.headers["x-tierwise-id"] for response in responses]


def read_sheet(proxy, route):
    return proxy.admin.get("/ui/data/sheet", params={"route": route}).json()


def click_label(main, name):
    """Click a label's button, and wait for the next row."""
    row = main.locator("div.request").get_attribute("data-key")
    main.get_by_role("button", name=name).click()
    expect(main.locator(f"[data-key={row}]")).to_have_count(0)


@pytest.fixture
def sheet_route(request, proxy, add_route):
    route = request.node.name.removeprefix("test_")[:30]
    add_route(route)
    send_audited_requests(proxy, route, [f"Sum {index}?\nBe\nbrief." for index in range(12)])
    return route


@pytest.fixture
def draw_sheet(open_view, sheet_route):
    def open_new_sheet():
        main = open_view("labelling", sheet_route)
        main.get_by_role("button", name="Draw a sheet").click()
        expect(get_metric(main, "This sheet")).to_have_text("0 of 12")
        return main

    return open_new_sheet


def test_two_tabs_share_one_sheet_and_lose_no_label(open_view, page, proxy, sheet_route):
    first = open_view("labelling", sheet_route)
    with page.context.expect_page() as opened:
        page.evaluate("void open(location.href)")  # the new tab inherits the session storage
    with opened.value as second_tab:
        second = second_tab.locator("main")
        expect(second).to_contain_text("No sheet has been drawn")
        first.get_by_role("button", name="Draw a sheet").click()
        expect(get_metric(first, "This sheet")).to_have_text("0 of 12")
        sheet_id = read_sheet(proxy, sheet_route)["id"]
        second.get_by_role("button", name="Draw a sheet").click()
        expect(get_metric(second, "This sheet")).to_have_text("0 of 12")
        assert read_sheet(proxy, sheet_route)["id"] == sheet_id

        click_label(first, "Correct")
        click_label(second, "Wrong")
        expect(second.get_by_role("alert")).to_contain_text("already labelled correct")
        for _ in range(4):
            click_label(first, "Correct")
            click_label(second, "Wrong")
    labels = [row["correct"] for row in read_sheet(proxy, sheet_route)["rows"]]
    assert (labels.count(True), labels.count(False)) == (5, 4)


def test_double_click_labels_one_row(draw_sheet, page, proxy, sheet_route):
    main = draw_sheet()
    click_label(main, "Correct")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    click_label(main, "Skip")
    assert read_sheet(proxy, sheet_route)["labelled"] == 1


def test_sheet_is_replaced_on_request(draw_sheet, page, proxy, sheet_route, add_route):
    main = draw_sheet()
    click_label(main, "Correct")
    page.once("dialog", lambda dialog: dialog.accept())
    main.get_by_role("button", name="Draw a new sheet").click()
    expect(get_metric(main, "This sheet")).to_have_text("0 of 12")

    add_route(
        sheet_route, tiers=[{"model": "small", "signal": "logprob", "threshold": 0.7}, "large"]
    )
    proxy.wait_for_status(lambda status: status["disagreement"] is None, sheet_route)
    wait_until(
        lambda: (
            send_audited_requests(proxy, sheet_route, ["Sum?"])
            and proxy.get_status(sheet_route)["disagreement"]
        )
    )
    page.reload()
    expect(main).to_contain_text("This sheet is outdated")
    main.get_by_role("button", name="Draw a new sheet").click()
    expect(get_metric(main, "This sheet")).to_have_text("0 of 1")
    expect(main).not_to_contain_text("outdated")


def test_upload_keeps_corrections_and_names_conflicts(draw_sheet, page, proxy, sheet_route):
    main = draw_sheet()
    click_label(main, "Correct")
    with page.expect_download() as download:
        main.get_by_role("button", name="Export CSV").click()
    header, *rows = csv.reader(io.StringIO(download.value.path().read_text("utf-8-sig")))
    expect(main.locator("[aria-busy]")).to_have_count(0)
    for name in ("Back", "Wrong", "Wrong"):
        click_label(main, name)
    rows[1][3], rows[2][3], rows[3][3], rows[9][3] = "yes", "Correct", "wrong", "maybe"
    content = io.StringIO()
    csv.writer(content).writerows([header, *rows])
    upload = {"name": "a.csv", "mimeType": "text/csv", "buffer": content.getvalue().encode()}
    page.set_viewport_size({"width": 360, "height": 700})
    main.get_by_label("Import CSV").set_input_files(upload)
    alert = main.get_by_role("alert")
    expect(alert).to_contain_text("2 labelled, 7 left blank, 2 refused. 1 changed since the export")
    expect(alert.get_by_text("labelled `no` after this file was exported")).to_be_in_viewport()
    expect(alert.get_by_text("Row 11: `correct`: 'maybe'")).to_be_in_viewport()

    def read_labels():
        return [row["correct"] for row in read_sheet(proxy, sheet_route)["rows"][:4]]

    assert read_labels() == [False, False, True, False]
    main.get_by_role("button", name="Use the file's labels").click()
    expect(alert).to_contain_text("3 labelled")
    assert read_labels() == [False, True, True, False]


def test_route_over_tolerance_says_so_and_is_listed_first(open_view, proxy, add_route):
    add_route("shadow", mode="observe")
    while proxy.get_status("shadow")["audits"]["done"] < 5:
        send_audited_requests(proxy, "shadow", ["How many, with a slip?"] * 12)
    main = open_view("overview", "shadow")
    expect(main.locator(".headline")).to_contain_text("The tolerance of 5% is broken")
    expect(main.locator("h1 .badge.bad")).to_have_text("over tolerance")
    states = open_view("routes").locator("h2 .badge").all_text_contents()
    assert set(states[: states.index("over tolerance")]) <= {"breach", "blind", "failing"}


@pytest.mark.parametrize("word_count", [1000, 7000])
def test_difference_in_long_responses_is_marked_in_view(open_view, proxy, add_route, word_count):
    add_route("essays")
    [request_id] = send_audited_requests(proxy, "essays", [f"Essay {word_count}"])
    main = open_view("disagreements", "essays", reload=word_count)
    marks = main.locator(f"[data-key={request_id}] mark")
    expect(marks).to_have_text(["1250", "1520"])
    for mark in marks.all():
        expect(mark).to_be_in_viewport()


def test_diff_preserves_text_and_marks_scattered_edits(open_view, page):
    open_view("overview")
    words = [f"w{index}" for index in range(3000)]
    edited = ["new", *words[:900], "x", *words[901:2000], *words[2001:]]
    compute = "async ([a, b]) => (await import('./ui/static/diff.js')).computeSegments(a, b)"
    for left, right, expected in (
        (edited, words, ["new", "x"]),
        (words, edited, ["w900", "w2000"]),
    ):
        segments = page.evaluate(compute, [" ".join(left), " ".join(right)])
        assert [part["changed"].strip() for part in segments if "changed" in part] == expected
        assert "".join(text for part in segments for text in part.values()) == " ".join(left)


def test_tool_turn_shows_question(open_view, proxy, add_route):
    add_route("agent")
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    tool_turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "sum: 4"},
    ]
    history = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 3]
    for turn_count in (1, 100):
        messages = [*history, {"role": "user", "content": "My total?"}, *tool_turn * turn_count]
        report = proxy.wait_for_details(proxy.post(model="agent", messages=messages))
        main = open_view("requests", "agent", id=report.request.id)
        expect(main).to_contain_text(report.request.id)
        expect(main.locator("pre:visible")).to_contain_text(["My total?", "sum: 4"])


def test_request_details_show_retries_and_cause_of_failure(open_view, proxy, add_route):
    add_route("flaky", tiers=["judge"])
    proxy.upstream.set_script("judge", ScriptedFailure(503), ScriptedFailure(401))
    try:
        report = proxy.wait_for_details(proxy.post(model="flaky"))
    finally:
        proxy.upstream.set_script("judge", ScriptedResponse(VERDICT))
    main = open_view("requests", "flaky", id=report.request.id)
    expect(main.locator(".failures li")).to_have_text(
        [
            "judge (answer) was retried after: HTTP 503 Service Unavailable",
            "judge (answer) failed: HTTP 401 Unauthorized",
        ]
    )


def test_unknown_route_shows_message(open_view, page, proxy):
    main = open_view("overview")
    page.goto(f"{proxy.url}/ui#view=scores&route=gone")
    expect(main.get_by_role("alert")).to_contain_text("There is no route “gone”")
    main.get_by_role("link", name="Show all routes").click()
    expect(main.get_by_role("heading", name="All routes")).to_be_visible()


def test_navigation_keeps_period_and_scroll_position(open_view, page):
    main = open_view("overview", seconds=3600)
    page.get_by_role("link", name="Scores").click()
    page.get_by_role("link", name="Overview").click()
    expect(main.locator(".segments [aria-current]")).to_have_text("1 h")
    page.evaluate("scrollTo(0, 300)")
    page.get_by_role("link", name="Scores").dispatch_event("click")
    expect(main).to_contain_text("Score against regression")
    page.go_back()
    expect(main).to_contain_text("Over time")
    assert page.evaluate("scrollY") == 300
    main.get_by_role("link", name="All", exact=True).click()
    expect(main.locator(".segments [aria-current]")).to_have_text("All")


def test_tabs_and_chart_tooltip_fit_mobile_viewport(open_view, page):
    page.set_viewport_size({"width": 360, "height": 700})
    chart = open_view("scores").locator(".chart").first
    for tab in page.locator(".tabs a").all():
        expect(tab).to_be_in_viewport(ratio=1)
        assert tab.bounding_box()["height"] >= 44
    chart.click()
    plot_box = chart.bounding_box()
    assert chart.locator(".tooltip").bounding_box()["y"] >= plot_box["y"] + plot_box["height"]


def test_paused_proxy_is_marked_stale(open_view, page, proxy):
    open_view("overview")
    proxy.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator(".connection-status")).to_have_text("Stale", timeout=20_000)
        expect(page.get_by_role("alert")).to_contain_text("The proxy is not responding.")
    finally:
        proxy.process.send_signal(signal.SIGCONT)
    expect(page.locator(".connection-status")).to_have_text("Live")


def test_sign_in_reports_unreachable_proxy(open_view, page):
    open_view("overview")
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Admin key").fill(ADMIN_KEY)
    page.context.set_offline(True)
    try:
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The proxy cannot be reached.")
    finally:
        page.context.set_offline(False)
    expect(page.locator(".connection-status")).to_have_text("Live")


def test_served_cheaply_ignores_change_of_last_tier(open_view, proxy, add_route):
    add_route("swapped")
    send_audited_requests(proxy, "swapped", ["A hard one?"] * 3)
    add_route("swapped", tiers=[proxy.config["routes"]["auto"]["tiers"][0], "judge"])
    expect(get_metric(open_view("overview", "swapped"), "Served cheaply")).to_have_text("0%")


def test_breach_headline_follows_current_on_breach(open_view, proxy, add_route):
    add_route("retreating", on_breach="retreat")
    send_audited_requests(proxy, "retreating", ["How many, with a slip?"] * 19)
    headline = open_view("overview", "retreating").locator(".headline")
    expect(headline).to_contain_text("The last tier serves everything.")
    add_route("retreating", on_breach="alert")
    expect(headline).to_contain_text("Cheap responses are still served.")
    expect(headline).not_to_contain_text("serves everything")


def test_score_card_names_signal_and_threshold(open_view):
    expect(open_view("scores").locator("h2")).to_have_text(
        "small · logprob · threshold 0.8 present"
    )

from playwright.sync_api import expect


def test_report_groups_filters_and_downloads(open_view, page):
    main = open_view("reports", **{"from": "yesterday"})
    expect(main.locator("tbody")).to_contain_text("(unnamed key)")
    main.get_by_role("link", name="Route").click()
    expect(main.get_by_role("cell", name="auto", exact=True)).to_be_visible()
    with page.expect_download() as download:
        main.get_by_role("button", name="Download CSV").click()
    assert ",auto,4," in download.value.path().read_text()
    main.get_by_label("First day").fill("2020-02-01")
    main.get_by_label("Last day").fill("2020-01-31")
    main.get_by_role("button", name="Show").click()
    expect(main.get_by_role("alert")).to_contain_text("is after")
    main.get_by_label("First day").fill("2020-01-01")
    main.get_by_role("button", name="Show").click()
    expect(main).to_contain_text("No requests in this period")

import pytest

from tests.support.proxy import wait_until
from tierwise.api.ui import data, labels


def test_data_endpoints_require_admin_key(proxy):
    routes = [*data.router.routes, *labels.router.routes]
    assert len(routes) > 10
    with proxy.create_client() as anonymous_client:
        for route in routes:
            [method] = route.methods
            for client in (anonymous_client, proxy.http):
                assert client.request(method, f"{route.path}?route=auto").status_code == 401


def test_index_is_public_with_strict_content_security_policy(proxy):
    response = proxy.create_client().get("/ui")
    policy = response.headers["content-security-policy"]
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert "default-src 'none'" in policy and "trusted-types 'none'" in policy
    assert "unsafe" not in policy
    assert proxy.admin.get("/ui/data/routes").headers["cache-control"] == "no-store"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("static/%2e%2e/page.py", 404),
        ("static/%2fetc/passwd", 404),
        ("static/%00", 404),
        ("static/views", 404),
        ("static/", 404),
        ("data/timeline?route=%00", 404),
        ("data/timeline", 400),
        ("data/timeline?route=auto&seconds=0", 400),
        (f"data/timeline?route=auto&seconds={10**30}", 400),
        (f"data/disagreements?route=auto&before={2**63}", 400),
        ("data/disagreements?route=auto&workload=%00", 400),
        ("data/request?id=%00", 404),
    ],
)
def test_invalid_url_returns_error_message(proxy, path, status):
    response = proxy.admin.get(f"/ui/{path}")
    assert response.status_code == status and response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "media_type"),
    [("app.js", "text/javascript"), ("layout.css", "text/css"), ("icon.svg", "image/svg+xml")],
)
def test_static_file_revalidates_with_security_headers(proxy, path, media_type):
    response = proxy.http.get(f"/ui/static/{path}")
    assert response.headers["content-type"].startswith(media_type)
    revalidated = proxy.http.get(response.url, headers={"if-none-match": response.headers["etag"]})
    assert (response.status_code, revalidated.status_code) == (200, 304)
    for headers in (response.headers, revalidated.headers):
        assert headers["cache-control"] == "no-cache"
        assert headers["x-content-type-options"] == "nosniff"
        assert headers["referrer-policy"] == "same-origin"
        assert "default-src 'none'" in headers["content-security-policy"]


def test_label_endpoints_reject_invalid_input(proxy):
    def post_and_get_error(path, **body):
        response = proxy.admin.post(f"/ui/data/{path}", **body)
        return response.status_code, response.json()["error"]["message"]

    assert post_and_get_error("label", json={"row": "row_\0", "correct": True})[0] == 404
    assert "no audited cheap answer" in post_and_get_error("sheet?route=fresh")[1]
    assert (
        "has no header that names `row_id`"
        in post_and_get_error("sheet.csv", content=b"a,b\n1,2")[1]
    )
    assert (
        "not UTF-8"
        in post_and_get_error("sheet.csv", content="row_id,correct,é".encode("cp1252"))[1]
    )


def test_sheet_contains_draft_in_observe_mode(proxy):
    user_message = {"role": "user", "content": "How many, with a slip?"}
    body = {
        "model": "observed",
        "max_tokens": 50,
        "system": "Be brief.",
        "messages": [user_message],
    }

    def send_and_count_audits():
        assert proxy.http.post("/v1/messages", json=body).json()["content"][0]["text"] == "4"
        return proxy.get_status("observed")["audits"]["done"]

    wait_until(send_and_count_audits)
    proxy.admin.post("/ui/data/sheet?route=observed").raise_for_status()
    case = proxy.admin.get("/ui/data/sheet?route=observed").json()["case"]
    assert case == {
        "row": case["row"],
        "conversation": [
            {"role": "system", "text": "Be brief."},
            {"role": "user", "text": user_message["content"]},
        ],
        "answer": "5",
        "correct": None,
    }

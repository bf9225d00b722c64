import json
import socket
from http.client import HTTPResponse

BODY = json.dumps({"model": "auto", "messages": [{"role": "user", "content": "Hi"}]}).encode()
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"


def read_response(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


def test_h2c_upgrade_is_declined_and_body_is_read(proxy):
    upgrade_headers = (
        b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n"
    )
    with socket.create_connection(("127.0.0.1", proxy.port), 60) as connection:
        for framed_body in (
            b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY),
            b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY),
        ):
            connection.sendall(HEAD + upgrade_headers + framed_body)
            assert read_response(connection)[0] == 200


def test_unbounded_header_closes_connection(proxy):
    sent_bytes = 0
    with socket.create_connection(("127.0.0.1", proxy.port), 60) as connection:
        connection.sendall(HEAD + b"cookie: ")
        try:
            while sent_bytes < 2**26:
                sent_bytes += connection.send(b"x" * 2**16)
        except ConnectionError:
            pass
    assert sent_bytes < 2**26
    assert proxy.http.get("/healthz", headers={"cookie": "x" * 60_000}).status_code == 200

import json
import time

import openai
import pytest
import sqlalchemy as sa

from tests.quotas.conftest import KeyClient, build_config
from tests.support.proxy import Proxy, wait_until
from tests.support.scripted import ScriptedResponse
from tierwise.api.auth import Authenticator, require_client_key
from tierwise.cli import keys as commands
from tierwise.config.load import ConfigSource
from tierwise.core.client import ApiClient
from tierwise.core.errors import RequestError, UsageError
from tierwise.quotas.keyring import Keyring
from tierwise.store import keys
from tierwise.store.engine import tables
from tierwise.store.engine.migrate import open_database

LOCAL = {b"host": b"127.0.0.1"}


def test_key_lifecycle_applies_on_every_replica(replicas):
    created = replicas[0].run("keys", "create", "web", "--route", "auto", "--budget", "50")
    secret = created.stdout.strip()
    clients = [replica.create_client(secret) for replica in replicas]
    for replica, client in zip(replicas, clients, strict=True):
        wait_until(lambda client=client: client.get("/v1/models").is_success)
        sdk = replica.openai.with_options(api_key=secret)
        sdk.chat.completions.create(model="auto", messages=[{"role": "user", "content": "Hi"}])
    assert clients[0].get("/admin/status").status_code == 401

    assert replicas[1].run("keys", "revoke", "web").returncode == 0
    for client in clients:
        wait_until(lambda client=client: client.get("/v1/models").status_code == 401)
    with pytest.raises(openai.AuthenticationError):
        sdk.chat.completions.create(model="auto", messages=[{"role": "user", "content": "Hi"}])

    listed = replicas[0].run("keys", "list", "--json").stdout
    (key,) = (key for key in json.loads(listed) if key["name"] == "web")
    assert (key["requests"], key["tokens"], key["hint"]) == (2, 202, secret[-4:])
    assert key["spent_usd"] == pytest.approx(2 * (100 * 25 + 100) / 1e6)
    with replicas[0].database.open_connection() as connection:
        stored = str(connection.execute(tables.keys.select()).all())
    assert secret[3:-4] not in stored + listed + created.stderr + replicas[0].log


def test_key_is_restricted_to_its_routes(create_key_client, upstream):
    key = create_key_client(routes=("auto",))
    client = key.clients[0]
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["auto"]
    assert client.get("/v1/models/large").status_code == 404
    for name in ("large", "audited", "absent"):
        error = key.post(model=name).json()["error"]
        assert error["code"] == "model_not_found"
        assert error["message"].endswith("Use one of: auto.")
    assert not upstream.received
    assert key.post(model="auto").is_success


def test_opted_out_key_stores_no_text(create_key_client, upstream, replicas, redis):
    upstream.set_script("small", ScriptedResponse("a private answer"))
    key = create_key_client(store_text=False)
    responses = [key.post("a private question", "watched") for _ in range(3)]
    assert len(upstream.get_requests("small")) == 3
    assert all(replicas[0].wait_for_details(response).audit is None for response in responses)
    assert replicas[0].get_status("watched")["unauditable"] == 3
    with key.database.open_connection() as connection:
        rows = [connection.execute(sa.select(t)).all() for t in tables.metadata.sorted_tables]
    cached = [redis.client.get(name) for name in redis.client.keys("tierwise:cache:*")]
    assert "a private" not in f"{rows}{cached}"


def test_first_key_enables_authentication_permanently(tmp_path, upstream):
    with Proxy(tmp_path, build_config(upstream)) as proxy:
        assert proxy.post().is_success and proxy.admin.get("/metrics").is_success
        key = KeyClient([proxy])
        wait_until(lambda: proxy.post().status_code == 401)
        assert key.post().is_success
        assert proxy.admin.get("/metrics").status_code == 401
        keys.revoke_key(proxy.database, key.name, time.time())
        wait_until(lambda: key.post().status_code == 401)
        assert proxy.post().status_code == proxy.admin.get("/metrics").status_code == 401


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "DATABASE", "REDIS"):
        monkeypatch.delenv(f"TIERWISE_{name}", raising=False)
    file = tmp_path / "tierwise.yaml"
    file.write_text("models: {large: {url: 'http://127.0.0.1:9/v1', model: large}}")
    return file


def test_public_address_requires_active_key(config_file):
    config = ConfigSource(config_file).load_config()
    database = open_database(config.database)
    with pytest.raises(UsageError, match="tierwise keys create"):
        require_client_key("0.0.0.0", config)
    keys.create_key(database, ApiClient("only"), 1)
    require_client_key("0.0.0.0", config)
    keys.revoke_key(database, "only", 2)
    with pytest.raises(UsageError, match="no client key"):
        require_client_key("0.0.0.0", config)


def test_unloaded_or_empty_keyring_rejects_clients(config_file):
    keyring = Keyring(open_database(ConfigSource(config_file).resolve_database_url()), in_use=True)
    for status in (503, 401):
        with pytest.raises(RequestError) as refusal:
            Authenticator(keyring).authenticate_client(LOCAL)
        assert refusal.value.status == status
        keyring.load_keys()


def test_update_changes_only_given_settings(config_file, capsys):
    commands.create_key("web", config_file, ["large"], budget="5", per="day", rpm="60", tpm="1000")
    commands.update_key("web", config_file, budget="7.5", rpm="none", store_text=False)
    commands.list_keys(config_file)
    key_settings = "only large; $0.00 of $7.50 today; 1,000 tokens a minute; no stored text"
    assert capsys.readouterr().out.endswith(f"{key_settings}\n")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"name": "taken"}, "is taken"),
        ({"name": "two words"}, "ASCII letters"),
        ({"route": ["lage"]}, "write one of large"),
        ({"budget": "nan"}, "--budget 'nan'"),
        ({"budget": "-1"}, "from 0"),
        ({"budget": "1,5"}, "write a number"),
        ({"rpm": "0"}, "--rpm '0'"),
        ({"tpm": "1.5"}, "whole number"),
        ({"per": "day"}, "add --budget"),
    ],
)
def test_invalid_option_creates_no_key(config_file, options, expected_message):
    commands.create_key("taken", config_file)
    with pytest.raises(UsageError, match=expected_message):
        commands.create_key(**{"name": "new", "config": config_file} | options)
    with pytest.raises(UsageError, match="no key named 'new'"):
        commands.revoke_key("new", config_file)

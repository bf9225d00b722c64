"""A real PostgreSQL server for tests, on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from tests.support.programs import find_free_port, require_program


class Postgres:
    def __init__(self, durable=False):
        self._pg_ctl = require_program("pg_ctl")
        self.port = find_free_port()
        self._options = f"-p {self.port} -h 127.0.0.1 -k '' {'' if durable else '-F'}"
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None

    def __enter__(self):
        self._directory = Path(tempfile.mkdtemp(prefix="tierwise-postgres-"))
        if self._user:
            shutil.chown(self._directory, self._user)
        self._run_pg_ctl("init", "-o", "--no-sync -A trust -U tierwise -E UTF8 --no-locale")
        self.start()
        return self

    def __exit__(self, *_):
        if (self._directory / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        self._run_pg_ctl("start", "-l", self._directory / "log", "-o", self._options)

    def stop(self):
        self._run_pg_ctl("stop", "-m", "fast")

    @contextmanager
    def suspend_server(self):
        """Suspend the server, so that it accepts connections but never responds."""
        pid = int((self._directory / "data" / "postmaster.pid").read_text().split()[0])
        server = psutil.Process(pid)
        server.suspend()
        children = server.children()
        try:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
            yield
        finally:
            for process in (*children, server):
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def _run_pg_ctl(self, *arguments):
        command = [self._pg_ctl, "-s", "-D", self._directory / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._directory, check=True)

    def restart_as_standby(self):
        self.stop()
        (self._directory / "data" / "standby.signal").touch()
        self.start()

    def create_database(self):
        name, server = (
            f"test_{secrets.token_hex(6)}",
            f"postgresql://tierwise@127.0.0.1:{self.port}",
        )
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"


@contextmanager
def run_pgbouncer(postgres, pool_size):
    """Yields the port of a PgBouncer in transaction mode, in front of `postgres`."""
    executable, port = require_program("pgbouncer"), find_free_port()
    with tempfile.TemporaryDirectory(prefix="tierwise-pgbouncer-") as directory:
        config_file = Path(directory, "pgbouncer.ini")
        config_file.write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=tierwise\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
        )
        if postgres._user:
            for path in (directory, config_file):
                shutil.chown(path, postgres._user)
        with subprocess.Popen([executable, "-q", config_file], user=postgres._user) as process:
            try:
                while not _is_listening(port):
                    assert process.poll() is None, "pgbouncer exited"
                    time.sleep(0.05)
                yield port
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

"""A real Redis server for tests, on loopback."""

import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import redis

from tests.support.programs import find_free_port, require_program
from tests.support.proxy import wait_until


class RedisServer:
    def __init__(self):
        self._program = require_program("redis-server")
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.from_url(self.url)

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="tierwise-redis-")
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(
            [self._program, *options], cwd=self._directory.name, stdout=subprocess.DEVNULL
        )
        wait_until(self._is_ready)
        return self

    def _is_ready(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()

    @contextmanager
    def suspend_server(self):
        """Suspend the server, so that it accepts connections but never responds."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

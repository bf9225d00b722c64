"""Where the prepared llama.cpp and SmolLM2 files are, and how to run them."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx

from tests.support.programs import CACHE, find_free_port

LLAMA = CACHE / "llama"
SERVER = LLAMA / "bin" / "llama-server"
LOAD_TIMEOUT_S = 120


def get_model_path(size):
    return CACHE / "models" / f"smollm2-{size}.gguf"


def is_prepared(*sizes):
    return SERVER.exists() and all(get_model_path(size).exists() for size in sizes)


@contextmanager
def run_llama_server(size, *options, threads=1):
    """Run SmolLM2 of `size` as the model `smollm2-SIZE`, and give its base URL, ending in /v1.

    `options` are further arguments for llama-server. One thread is the default because several
    spin while they wait for each other, which is far slower on a busy machine.
    """
    port = find_free_port()
    command = [SERVER, "--model", get_model_path(size), "--alias", f"smollm2-{size}"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--threads", str(threads)]
    command += ["--ctx-size", "4096", *options]
    # MKL's own thread pool would compete with llama.cpp's.
    environment = os.environ | {"MKL_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            _wait_until_loaded(process, f"http://127.0.0.1:{port}/health", log)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _wait_until_loaded(process, health_url, log):
    deadline = time.monotonic() + LOAD_TIMEOUT_S
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(health_url).is_success:  # 503 while the model loads
                    return
            time.sleep(0.1)
    log.seek(0)
    raise RuntimeError(f"llama-server did not become ready:\n{log.read()[-2000:]}")

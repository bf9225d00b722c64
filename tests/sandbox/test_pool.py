import asyncio

import psutil

from tierwise.core.commands import Execute, ExecutionResult
from tierwise.sandbox import Sandbox, open_blocking_sandbox, probe_backends
from tierwise.sandbox.backends import BUBBLEWRAP, MONTY

FAST_JOB = Execute("def one(): return 1", "assert one() == 1", 60)
BLOCKING_JOB = Execute("import time\ntime.sleep(60)", "pass", 60)


def test_missing_backend_runs_nothing_and_reports_reason(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with open_blocking_sandbox([BUBBLEWRAP]) as execute:
        result = execute(Execute(f"open({str(tmp_path / 'ran')!r}, 'w')", "pass"))
    assert result.result == "unknown"
    assert "install the bubblewrap package" in result.reason
    assert not list(tmp_path.iterdir())


def test_probe_falls_back_to_monty_without_namespaces(monty, monkeypatch, tmp_path):
    bwrap = tmp_path / "bwrap"
    bwrap.write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2\nexit 1")
    bwrap.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    probe_result = asyncio.run(probe_backends())
    assert probe_result.backend is MONTY
    assert probe_result.problems == ("bubblewrap: No permissions to create new namespace",)


def test_full_pool_rejects_job_and_cancellation_kills_process(bubblewrap):
    async def run_scenario():
        sandbox = Sandbox(1, [BUBBLEWRAP])
        assert (await sandbox.execute_job(FAST_JOB)).result == "passed"
        blocking_task = asyncio.create_task(sandbox.execute_job(BLOCKING_JOB))
        await asyncio.sleep(0.1)
        refused = await sandbox.execute_job(Execute(FAST_JOB.code, FAST_JOB.tests, 0.05))
        assert refused == ExecutionResult("unknown", "the sandbox was busy for 0.05 s")
        blocking_task.cancel()
        results = await asyncio.gather(*(sandbox.execute_job(FAST_JOB) for _ in range(3)))
        assert results == [ExecutionResult("passed")] * 3
        await sandbox.close()

    before = set(psutil.Process().children())
    asyncio.run(run_scenario())
    assert set(psutil.Process().children()) <= before

"""Times one worker as it drains a queue of audits that a rule decides."""

from time import perf_counter

from benchmarks.hop import BenchmarkError
from benchmarks.hop.load import run_load
from benchmarks.hop.summary import TargetCheck
from benchmarks.hop.workloads import WORKLOADS
from benchmarks.survival.cluster import run_cluster, wait_until


async def measure_audit_throughput(requests: int) -> list[TargetCheck]:
    async with run_cluster(audit_rate=1) as cluster:
        proxy = await cluster.start_proxy()
        await run_load(cluster.build_target(proxy), WORKLOADS["small"], 16, 1800, requests)
        await wait_until(lambda: cluster.read_tally("served") == requests)
        proxy.stop()
        count = cluster.count_pending_audits()  # a long queue lowers the audit probability
        calls = (await cluster.mock.get_json("/"))["calls"]
        worker = await cluster.start_worker()
        started_at, cpu, initial_count = (
            perf_counter(),
            worker.get_cpu_seconds(),
            cluster.read_tally("verdict"),
        )
        await wait_until(lambda: cluster.read_tally("verdict") >= count)
        seconds, cpu = perf_counter() - started_at, worker.get_cpu_seconds() - cpu
        if (calls := (await cluster.mock.get_json("/"))["calls"] - calls) != count:
            raise BenchmarkError(f"{count} audits made {calls} calls, so not one each and no judge")
        if wrong_count := cluster.query_scalar(
            "SELECT count(*) FROM audits WHERE verdict <> 'agree'"
        ):
            raise BenchmarkError(f"{wrong_count} audits got the wrong verdict")
    timed_count = count - initial_count
    return [
        TargetCheck(
            f"Audits a second, one worker, over {timed_count:,.0f}",
            timed_count / seconds,
            300,
            at_least=True,
        ),
        TargetCheck("Worker's CPU per audit, ms", 1e3 * cpu / timed_count, 3.33),
    ]

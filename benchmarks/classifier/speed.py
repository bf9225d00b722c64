"""The time and memory of a fit on 100,000 simulated variants of the banking77 rows."""

import random
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from benchmarks.scenarios.figures import BenchmarkResult, check_maximum
from tests.support.recorded import load_recorded_rows
from tierwise.core.request import Request
from tierwise.core.response import ModelResponse
from tierwise.training.classifier import fit_classifier

_EXAMPLE_COUNT = 100_000


def measure_fit(_: int) -> Iterator[BenchmarkResult]:
    with ProcessPoolExecutor(1) as pool:
        cpu_s, peak_mb, size_kb = pool.submit(_fit_variants).result()
    yield check_maximum("CPU seconds to fit 100,000 examples", [cpu_s], 60, ".0f")
    yield check_maximum("peak memory in MB, with the requests", [peak_mb], 1000, ".0f")
    yield check_maximum("stored size in KB", [size_kb], 400, ".0f")


def _fit_variants() -> tuple[float, float, float]:
    """Each variant is a row with one word of another row inserted."""
    rows, generator, pairs = load_recorded_rows("extras/banking77"), random.Random(0), []
    for row in generator.choices(rows, k=_EXAMPLE_COUNT):
        words = row["prompt"].split()
        extra_word = generator.choice(generator.choice(rows)["prompt"].split())
        words.insert(generator.randrange(len(words)), extra_word)
        request = Request.from_messages([{"role": "user", "content": " ".join(words)}])
        pairs.append((request, ModelResponse(row["gold"])))
    started_at = time.process_time()
    classifier = fit_classifier(pairs)
    cpu_s = time.process_time() - started_at
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return cpu_s, peak_mb, len(classifier.model_dump_json()) / 2**10

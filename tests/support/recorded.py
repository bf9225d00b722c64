"""Recorded responses of real models, which are kept outside the repository."""

import gzip
import json
import os
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(
    os.environ.get("TIERWISE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")
)


def get_recorded_path(name):
    """The file called `name`, such as `traces/mmlu-logprob`; skips the test without it."""
    path = DATA_DIRECTORY / f"{name}.jsonl.gz"
    if not path.exists():
        pytest.skip(f"recorded data is absent: no {name} under TIERWISE_TEST_DATA")
    return path


def load_recorded_rows(name):
    with gzip.open(get_recorded_path(name), "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]

from itertools import cycle

import pytest

from tierwise.core.request import Request
from tierwise.routing.prefix_cache import CACHE_TTL_S, PrefixCache


def build_request(*texts):
    pairs = zip(cycle(["user", "assistant"]), texts)
    return Request.from_messages([{"role": r, "content": t} for r, t in pairs])


@pytest.mark.parametrize("shared_length", [5000, 32_000, 200_000])
def test_shared_prefix_is_located_until_it_expires(shared_length):
    cache = PrefixCache()
    requests = [build_request("a" * shared_length + letter * 9000) for letter in "bcde"]
    shares = [cache.predict_cache(request, 1000)[0].shared_share for request in requests[:3]]
    assert shares[0] == 0
    assert shares[2] == pytest.approx(shared_length / (shared_length + 9000), abs=0.004)
    assert cache.predict_cache(requests[3], 1000 + CACHE_TTL_S)[0].shared_share == 0


def test_previous_turn_is_shared_and_warm_only_if_sent():
    cache = PrefixCache()
    turns = ["a" * 20_000, "b" * 500, "c" * 500]
    _, key = cache.predict_cache(build_request(turns[0]), 1000)
    prediction, _ = cache.predict_cache(build_request(*turns), 1001)
    assert prediction.shared_share == pytest.approx(20 / 21, abs=0.004)
    assert (prediction.history_share, prediction.is_warm) == (20 / 21, False)
    cache.mark_sent(key, 1001)
    assert cache.predict_cache(build_request(*turns), 1002)[0].is_warm


def test_short_prompt_has_no_prediction():
    assert PrefixCache().predict_cache(build_request("a" * 1000), 1000) is None

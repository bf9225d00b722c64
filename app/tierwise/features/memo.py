"""Memoization bounded by memory use, since clients control the size of the inputs."""

from collections.abc import Callable
from operator import itemgetter

from cachetools import LRUCache, cached


def memoize_by_size[T](
    compute: Callable[[bytes], T], estimate_size: Callable[[bytes, T], int], max_bytes: int
) -> Callable[[bytes], T]:
    """Cache `compute`, evicting the least recently used results above `max_bytes`."""

    # `getsizeof` receives only the value, and the size depends on the key too.
    @cached(LRUCache(max_bytes, getsizeof=itemgetter(1)), key=lambda source: source)
    def compute_with_size(source: bytes) -> tuple[T, int]:
        value = compute(source)
        return value, estimate_size(source, value)

    return lambda source: compute_with_size(source)[0]

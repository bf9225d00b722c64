"""Matches a requested model name against route names, which may be glob patterns."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

_WILDCARDS = frozenset("*?[")


def is_pattern(name: str) -> bool:
    return not _WILDCARDS.isdisjoint(name)


def match_name(name: str, candidates: Collection[str]) -> str | None:
    """Return `name` if it is a candidate, else the longest matching pattern; the first on a tie."""
    if name in candidates:
        return name
    matches = (entry for entry in candidates if is_pattern(entry) and fnmatchcase(name, entry))
    return max(matches, key=len, default=None)


def expand_patterns(patterns: Iterable[str], names: Collection[str]) -> tuple[str, ...]:
    """Replace each pattern that is not in `names` with the `names` that it matches, if any."""
    expanded: list[str] = []
    for pattern in patterns:
        matches = [] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        expanded += matches or [pattern]
    return tuple(dict.fromkeys(expanded))


def get_listed_name(route_name: str, last_model_id: str, candidates: Collection[str]) -> str:
    """Return a name that selects `route_name`, without wildcards if one is known."""
    names = (route_name.strip("*"), last_model_id) if is_pattern(route_name) else ()
    return next(
        (n for n in names if n and not is_pattern(n) and match_name(n, candidates) == route_name),
        route_name,
    )

"""Compares current output with the output that the released code recorded."""

import math


def find_differences(actual, expected, path="$"):
    """Yield each difference. `actual` may have additional keys at any depth."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(actual[key], value, f"{path}.{key}")
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(actual) != len(expected):
            yield f"{path} has {len(actual)} items, expected {len(expected)}"
        for index, pair in enumerate(zip(actual, expected, strict=False)):
            yield from find_differences(*pair, f"{path}[{index}]")
    elif isinstance(expected, float) and isinstance(actual, int | float):
        # At 1e-12, two timestamps must agree within 2 ms.
        relative_tolerance = 1e-12 if expected > 1e9 else 1e-7
        if not math.isclose(actual, expected, rel_tol=relative_tolerance, abs_tol=1e-12):
            yield f"{path} is {actual!r}, expected {expected!r}"
    elif actual != expected:
        yield f"{path} is {actual!r}, expected {expected!r}"


def assert_contains(actual, expected):
    differences = list(find_differences(actual, expected))
    assert not differences, "\n".join(differences)

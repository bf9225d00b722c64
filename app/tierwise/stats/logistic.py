"""The logistic curve and its inverse."""

import math


def compute_sigmoid(x: float) -> float:
    # The tanh form cannot overflow.
    return 0.5 + 0.5 * math.tanh(x / 2)


def compute_logit(p: float) -> float:
    if not 0 < p < 1:
        return math.inf if p >= 1 else -math.inf
    return math.log(p / (1 - p))

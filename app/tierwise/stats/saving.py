"""The net saving of a cascade, for floats and NumPy arrays alike."""

from typing import Protocol, Self


class _Amount(Protocol):
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: Self | float, /) -> Self: ...


def compute_net_saving[T: _Amount](
    *, baseline_cost: T, serving_cost: T, audit_cost: T, audit_rate: T | float
) -> T:
    """Return what the cascade saves against the last tier alone, in the unit of the costs.

    The three costs cover the same requests:

    - `baseline_cost`: sending every request to the last tier alone.
    - `serving_cost`: every call made while serving, including rejected drafts and checks.
    - `audit_cost`: auditing every response that a cheap tier served (references and judges).

    `audit_rate` is the probability that such a response is audited: the route's base rate at the
    response's score. Pass 1 where `audit_cost` is the measured cost of the audits that ran.
    """
    return baseline_cost - serving_cost - audit_cost * audit_rate

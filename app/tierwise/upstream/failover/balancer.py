"""`LoadBalancer`: selects a deployment by affinity, weight and unanswered calls."""

import math
import random
from collections import OrderedDict
from collections.abc import Sequence

from tierwise.upstream.deployment import Deployment
from tierwise.upstream.failover.affinity import AffinityKeys

# How many calls a deployment may be ahead of its share before a prefix spreads to the others.
MAX_IMBALANCE = 16
_IMBALANCE_DECAY_S = 60.0
# Calls without any response after which a deployment is avoided. Moving a prefix costs more.
STALL_CALL_COUNT, _AFFINITY_STALL_CALL_COUNT = 3, 8
_MAX_ASSIGNMENTS = 50_000


class LoadBalancer:
    """Smooth weighted round robin, which affinity may override by up to `MAX_IMBALANCE` calls."""

    def __init__(self, deployments: Sequence[Deployment]) -> None:
        self._credits = dict.fromkeys(deployments, 0.0)
        self._updated_at = 0.0
        self._assignments: OrderedDict[int | str, Deployment] = OrderedDict()

    def select_deployment(
        self, candidates: Sequence[Deployment], keys: AffinityKeys, is_stateful: bool, now: float
    ) -> Deployment:
        selected = self._find_affine_deployment(candidates, keys, is_stateful) or max(
            _exclude_stalled(candidates, STALL_CALL_COUNT), key=self._credits.__getitem__
        )
        decay = math.exp((self._updated_at - now) / _IMBALANCE_DECAY_S)
        self._updated_at = now
        total_weight = sum(deployment.weight for deployment in candidates)
        for deployment in candidates:
            credit = self._credits[deployment] * decay + deployment.weight / total_weight
            credit -= deployment is selected
            self._credits[deployment] = max(-2 * MAX_IMBALANCE, min(credit, 2 * MAX_IMBALANCE))
        return selected

    def record_assignment(self, key: int | str | None, deployment: Deployment) -> None:
        """Record that `deployment` served the conversation, or stores the response, `key`."""
        if key is not None:
            self._assignments[key] = deployment
            self._assignments.move_to_end(key)
            if len(self._assignments) > _MAX_ASSIGNMENTS:
                self._assignments.popitem(last=False)

    def _find_affine_deployment(
        self, candidates: Sequence[Deployment], keys: AffinityKeys, is_stateful: bool
    ) -> Deployment | None:
        if keys.prefix is None and not is_stateful:
            return None
        assigned = self._assignments.get(keys.previous_response or keys.conversation or 0)
        if is_stateful and assigned in candidates:
            return assigned
        if keys.prefix is None:
            return None
        candidates = _exclude_stalled(candidates, _AFFINITY_STALL_CALL_COUNT)
        if assigned in candidates and keys.is_continuation:
            return assigned
        prefix = keys.prefix
        preferred = min(candidates, key=lambda deployment: _rank_deployment(deployment, prefix))
        return preferred if self._credits[preferred] > -MAX_IMBALANCE else None


def _rank_deployment(deployment: Deployment, prefix: int) -> float:
    """Weighted rendezvous hashing, on which all replicas agree."""
    return random.Random(f"{prefix} {deployment.name}").expovariate(deployment.weight)


def _exclude_stalled(candidates: Sequence[Deployment], min_count: int) -> Sequence[Deployment]:
    """Exclude those with over twice the unanswered calls, by weight, of the least loaded one."""
    limit = 2 * min((len(d.unanswered_calls) + 1) / d.weight for d in candidates)
    return [
        deployment
        for deployment in candidates
        if len(deployment.unanswered_calls) < max(min_count, limit * deployment.weight)
    ]

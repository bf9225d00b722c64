"""Finds new templates in a sample of fingerprints."""

from collections import defaultdict
from collections.abc import Iterable

from tierwise.workloads.alignment import MIN_SAMPLES, Alignment, Sample
from tierwise.workloads.fingerprint import Fingerprint, Partition
from tierwise.workloads.matcher import Matcher, is_catch_all
from tierwise.workloads.shingles import unpack_shingles
from tierwise.workloads.template import Template


def discover_templates(
    fingerprints: Iterable[Fingerprint], existing: Iterable[Template] = ()
) -> list[Template]:
    """Return templates for the `fingerprints` that no `existing` template matches.

    The result does not depend on the order of `fingerprints`.
    """
    matcher = Matcher(existing)
    samples: dict[Partition, list[bytes]] = defaultdict(list)
    conversations = set()
    for fingerprint in fingerprints:
        partition = fingerprint.partition
        # A conversation counts once, and so do copies of a user message.
        if fingerprint.is_follow_up or partition.source == "user":
            key = (partition, fingerprint.conversation_hash, fingerprint.shingles)
            if key in conversations:
                continue
            conversations.add(key)
        workload_id = matcher.assign_fingerprint(fingerprint)
        if is_catch_all(workload_id) or workload_id == partition.parent:
            samples[partition].append(fingerprint.shingles)

    templates = {}
    for partition, packed in samples.items():
        if len(packed) < MIN_SAMPLES:
            continue
        unique = {shingles: Sample(unpack_shingles(shingles)) for shingles in set(packed)}
        pending = [[unique[shingles] for shingles in sorted(packed)]]
        visited = set()
        while pending:
            subset = pending.pop()
            if (subset_key := tuple(subset)) in visited:
                continue
            visited.add(subset_key)
            alignment = Alignment(partition, subset)
            template = alignment.derive_template()
            if template and template.id not in matcher.templates:
                templates[template.id] = template
            pending += alignment.subsets
    return [templates[template_id] for template_id in sorted(templates)]

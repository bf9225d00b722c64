"""Assigns a request, or a stored fingerprint, to a workload.

A request tries a bounded cache of exact instructions, then the text patterns of the templates
already seen, and only then its shingles.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from tierwise.core.request import Request
from tierwise.workloads.fingerprint import (
    Fingerprint,
    Partition,
    Source,
    compute_fingerprint,
    compute_partition,
    hash_group,
    read_instructions,
    truncate_instructions,
)
from tierwise.workloads.pattern import TextPattern
from tierwise.workloads.shingles import hash_shingles, tokenize_text, unpack_shingles
from tierwise.workloads.template import Template

NO_TEMPLATE = "no-template"
UNMATCHED = "unmatched"
MAX_CACHE_SIZE = 4096
_PREFIX_KEY_LENGTH = 16
_MIN_SIMILAR_SHINGLES = 4


def format_catch_all_id(name: str, group: str = "") -> str:
    """Return the workload id of NO_TEMPLATE or UNMATCHED in the declared `group`."""
    return _join_id(name, hash_group(group))


def _join_id(name: str, group_hash: str) -> str:
    return f"{name}.{group_hash}" if group_hash else name


def is_catch_all(workload_id: str) -> bool:
    return workload_id.startswith((NO_TEMPLATE, UNMATCHED))


def _get_default_id(partition: Partition) -> str:
    if partition.parent:
        return partition.parent
    has_instructions = partition.source == "system" or partition.has_tools_or_schema
    return _join_id(UNMATCHED if has_instructions else NO_TEMPLATE, partition.group_hash)


class _PartitionIndex:
    def __init__(self, partition: Partition, templates: list[Template]) -> None:
        self._partition = partition
        # The most specific template wins.
        self._templates = sorted(templates, key=lambda t: (-sum(map(len, t.runs)), t.id))
        self._shingles = {t.id: set(unpack_shingles(b"".join(t.runs))) for t in templates}
        self._ids_by_shingle = defaultdict(list)
        if partition.source == "user":
            for template_id, shingles in self._shingles.items():
                for shingle in shingles:
                    self._ids_by_shingle[shingle].append(template_id)
        self._patterns: dict[str, list[tuple[str, TextPattern, str]]] = {}
        self._seen_ids: set[str] = set()

    def assign_text(self, text: str) -> str:
        for key in (text[:_PREFIX_KEY_LENGTH], ""):
            for literal, pattern, template_id in self._patterns.get(key, ()):
                if literal in text and pattern.matches_text(text):
                    return template_id
        tokens = tokenize_text(text)
        shingles = hash_shingles(tokens)
        workload_id, template = self.assign_shingles(shingles)
        if template and template.id not in self._seen_ids:
            self._seen_ids.add(template.id)
            if not self._has_specialization(template):
                ranges = template.locate_slots(shingles) or []
                self._add_pattern(TextPattern(text, tokens, template.slots, ranges), template.id)
        return workload_id

    def _add_pattern(self, pattern: TextPattern, template_id: str) -> None:
        prefix = pattern.prefix
        key = prefix[:_PREFIX_KEY_LENGTH] if len(prefix) >= _PREFIX_KEY_LENGTH else ""
        self._patterns.setdefault(key, []).append((pattern.longest_literal, pattern, template_id))

    def _has_specialization(self, template: Template) -> bool:
        """Whether a pattern of `template` could take requests from a more specific template."""
        shingles = self._shingles[template.id]
        preferred = self._templates[: self._templates.index(template)]
        return any(shingles <= self._shingles[other.id] for other in preferred)

    def assign_shingles(self, shingles: bytes) -> tuple[str, Template | None]:
        for template in self._templates:
            if template.locate_slots(shingles) is not None:
                return template.id, template
        if self._ids_by_shingle and self._resembles_template(shingles):
            return _join_id(UNMATCHED, self._partition.group_hash), None
        return _get_default_id(self._partition), None

    def _resembles_template(self, shingles: bytes) -> bool:
        """Whether a user message holds edited instructions, which NO_TEMPLATE must not serve."""
        counts: Counter[str] = Counter()
        for shingle in self._ids_by_shingle.keys() & unpack_shingles(shingles):
            counts.update(self._ids_by_shingle[shingle])
        return any(
            count >= max(_MIN_SIMILAR_SHINGLES, len(self._shingles[template_id]) / 2)
            for template_id, count in counts.items()
        )


class Matcher:
    """Matches one route's `templates`. Build a new one when they change."""

    def __init__(self, templates: Iterable[Template] = ()) -> None:
        self.templates = {template.id: template for template in templates}
        by_partition = defaultdict(list)
        for template in self.templates.values():
            by_partition[template.partition].append(template)
        self._indexes = {key: _PartitionIndex(key, value) for key, value in by_partition.items()}
        self._cache: dict[int, str] = {}
        self._child_partitions = {
            key: partition
            for key, template in self.templates.items()
            if (partition := template.child_partition)
        }
        self._parent_ids = {p.parent for p in self._indexes} & self._child_partitions.keys()

    def assign_request(self, request: Request, group: str = "") -> str:
        """Return the workload id. `group` is the declared group from `Route.resolve_group`."""
        workload_id = self._assign_instructions(request, group)
        if workload_id in self._parent_ids:
            source, text = read_instructions(request, skips_system=True)
            return self._assign_text(self._child_partitions[workload_id], source, text)
        return workload_id

    def needs_samples(self, workload_id: str) -> bool:
        """Whether discovery may find templates among the requests of `workload_id`."""
        return workload_id in self._child_partitions or is_catch_all(workload_id)

    def compute_fingerprint(self, request: Request, group: str = "") -> Fingerprint:
        """Return the fingerprint of the user message if the system prompt is generic."""
        partition = self._child_partitions.get(self._assign_instructions(request, group))
        return compute_fingerprint(request, group, partition)

    def _assign_instructions(self, request: Request, group: str) -> str:
        source, text = read_instructions(request)
        return self._assign_text(compute_partition(request, source, group), source, text)

    def _assign_text(self, partition: Partition, source: Source, text: str) -> str:
        if (index := self._indexes.get(partition)) is None:
            return _get_default_id(partition)
        text = truncate_instructions(source, text)
        key = hash((partition, text))
        if (workload_id := self._cache.get(key)) is None:
            if len(self._cache) >= MAX_CACHE_SIZE:
                self._cache.clear()
            workload_id = self._cache[key] = index.assign_text(text)
        return workload_id

    def assign_fingerprint(self, fingerprint: Fingerprint) -> str:
        if (index := self._indexes.get(fingerprint.partition)) is None:
            return _get_default_id(fingerprint.partition)
        return index.assign_shingles(fingerprint.shingles)[0]

"""Holds a run's tasks in a temporary file, since a log may not fit in memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

import msgspec
from msgspec.structs import replace

from tierwise.lab.tasks import EvaluationTask, get_group_spellings, rename_group

_decode_task = msgspec.json.Decoder(EvaluationTask).decode


@dataclass(frozen=True)
class TaskSpool:
    """Supports one iteration at a time."""

    file: IO[bytes]
    task_count: int
    group_spellings: Mapping[str, str]

    def __len__(self) -> int:
        return self.task_count

    def __iter__(self) -> Iterator[EvaluationTask]:
        self.file.seek(0)
        return (rename_group(_decode_task(line), self.group_spellings) for line in self.file)


@contextmanager
def open_task_spool(
    tasks: Iterable[EvaluationTask], overrides: Mapping[str, object]
) -> Iterator[TaskSpool]:
    """Store `tasks`, with the Chat Completions fields in `overrides` replacing their own."""
    task_count, group_counts = 0, Counter[str]()
    with TemporaryFile() as file:
        for task in tasks:
            file.write(msgspec.json.encode(_apply_overrides(task, overrides)) + b"\n")
            task_count += 1
            if task.group:
                group_counts[task.group] += 1
        yield TaskSpool(file, task_count, get_group_spellings(group_counts))


def _apply_overrides(task: EvaluationTask, overrides: Mapping[str, object]) -> EvaluationTask:
    if not overrides:
        return task
    chat = {**(task.chat or {}), **overrides}
    if "max_tokens" in overrides:
        chat.pop("max_completion_tokens", None)  # it would take precedence
    return replace(task, chat=chat)

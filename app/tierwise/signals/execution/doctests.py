"""Turns the `>>>` examples of a prompt into assertions.

Values are compared, not their printed forms, because prompts write "a" where Python prints 'a'.
"""

import ast
import io
import re
from collections.abc import Iterator

from tierwise.signals.execution.code_extraction import parse_source

# Examples are parsed on the serving thread.
MAX_CHARACTERS = 16_000
_EXAMPLE_TERMINATORS = ('"""', "'''", "```")


def extract_assertions(prompt: str) -> str | None:
    """Return None if the prompt has no example with an expected value, or exceeds the limits."""
    statements: list[str] = []
    size = 0
    for source, expected in _iter_examples(prompt):
        size += len(source) + len(expected) + 20
        if size > MAX_CHARACTERS:
            return None
        statements.append(_build_statement(source, expected))
    tests = "\n".join(statements)
    return tests if re.search(r"(?m)^ *assert ", tests) else None


def _iter_examples(prompt: str) -> Iterator[tuple[str, str]]:
    for start in re.finditer(r"(?m)^[ \t]*>>> ", prompt):
        indent = start[0][:-4]
        text = prompt[start.end() : start.end() + MAX_CHARACTERS]
        lines = (line.rstrip() for line in io.StringIO(text))
        source = [next(lines, "")]
        expected: list[str] = []
        for line in lines:
            bare = line.strip()
            if not bare or bare.startswith((">>>", *_EXAMPLE_TERMINATORS)):
                break
            if not expected and bare.startswith("... "):
                source.append(line.lstrip()[4:])
            else:
                expected.append(line.removeprefix(indent).removesuffix('"""'))
        yield "\n".join(source).strip(), "\n".join(expected)


def _build_statement(source: str, expected: str) -> str:
    tree = parse_source(source)
    if tree is None or not tree.body:
        return ""  # a quotation, or another language
    if expected.startswith("Traceback"):
        return _build_raises_assertion(source, expected)
    node = tree.body[0]
    if len(tree.body) > 1 or not isinstance(node, ast.Expr):
        return source
    value = f"({source}\n)" if "#" in source else f"({source})"
    if not expected:
        return f"assert {value}" if isinstance(node.value, ast.Compare) else source
    if source.startswith("print("):
        printed = value.replace("print(", "(lambda *v: ' '.join([str(x) for x in v]))(", 1)
        return f"assert {printed}.strip() == {expected.strip()!r}"
    # Prose often follows an example with no blank line between.
    for literal in (expected, expected.partition("\n")[0]):
        if _is_literal(literal):
            return f"assert {value} == ({literal}" + ("\n)" if "#" in literal else ")")
    return f"assert repr({value}) == {expected!r}"


def _build_raises_assertion(source: str, expected: str) -> str:
    names = re.findall(r"(?m)^(\w+)(?::|$)", expected)
    body = source.replace("\n", "\n    ")
    error = names[-1] if names else "Exception"
    return f"try:\n    {body}\nexcept {error}:\n    pass\nelse:\n    assert False"


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text.strip())
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        return False
    return True

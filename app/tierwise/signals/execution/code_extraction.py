"""Finds the Python in a draft, and the part of the prompt that it completes."""

import ast
import re

# Prompts are parsed on the serving thread, so long ones are skipped.
MAX_STUB_LENGTH = 16_000
_FENCE = re.compile(r"( *)(?:```+|~~~+) *([\w+#-]*)")
_DEFINITION = re.compile(r"^(?:def|class|import|from|async def) |^\w+ *= *lambda\b", re.MULTILINE)
_CODE_START = re.compile(r"^(?:def \w+\(|class \w+[(:]|import \w|from [\w.]+ import )", re.M)


def build_program(prompt: str, draft: str) -> str:
    """Return the draft's code, preceded by the prompt's unfinished function if any.

    That supplies imports and helpers, and a signature for a draft that is only a body. Finished
    code in a prompt is never used: it would pass the tests on the draft's behalf.
    """
    blocks = _extract_code_blocks(draft)
    # Blocks that define nothing show usage or output.
    code = "\n".join([block for block in blocks if _DEFINITION.search(block)] or blocks or [draft])
    future_imports = re.findall(r"(?m)^from __future__ import [\w ,]+$", code)
    stub = _extract_stub(prompt)
    if stub and future_imports:  # they must come first
        return "\n".join([*future_imports, stub, code.replace("from __future__ ", "# ")])
    return f"{stub}\n{code}" if stub else code


def _extract_code_blocks(text: str) -> list[str]:
    """Return the Markdown code blocks whose language is Python or unspecified."""
    blocks: list[str] = []
    opening: re.Match[str] | None = None
    lines: list[str] = []
    for line in [*text.replace("\r\n", "\n").split("\n"), "```"]:
        fence = _FENCE.match(line)
        if opening is None:
            opening, lines = fence, []
        elif fence and not fence[2] and len(fence[1]) < len(opening[1]) + 4:
            if opening[2].lower() in ("", "py", "python", "python3"):
                blocks.append("\n".join(lines))
            opening = None
        else:
            lines.append(line.removeprefix(opening[1]))
    return blocks


def _extract_stub(prompt: str) -> str:
    if len(prompt) > MAX_STUB_LENGTH:
        return ""
    text = (_extract_code_blocks(prompt) or [prompt])[-1]
    start = _CODE_START.search(text)
    source = text[start.start() :].rstrip() if start else ""
    tree = parse_source(source)
    last = tree.body[-1] if tree and tree.body else None
    if not isinstance(last, ast.FunctionDef):
        return ""
    return source if all(map(_is_noop, last.body)) else ""


def _is_noop(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Pass)


def parse_source(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return None

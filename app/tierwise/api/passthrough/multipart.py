"""Reads and replaces the `model` field of a multipart form, or of the first bytes of one."""

import re
from email.message import Message

from tierwise.core.errors import RequestError

_PART_HEAD = re.compile(rb"\r\n((?:[^\r\n]+\r\n)+)\r\n")
_DISPOSITION = re.compile(
    rb'^content-disposition: *form-data; *name=("?)([\w.\[\]-]+)\1'
    rb'(?:; *filename\*?=(?:"(?:[^"\\\r]|\\.)*"|[^;"\r]*))*\r$',
    re.IGNORECASE | re.MULTILINE,
)


def get_delimiter(content_type: str) -> bytes | None:
    """Return the delimiter of a form's parts, or None for another content type."""
    header = Message()
    header["content-type"] = content_type
    if header.get_content_type() != "multipart/form-data":
        return None
    boundary = header.get_boundary()
    if not (boundary and boundary.isascii()) or content_type.lower().count("boundary=") != 1:
        raise RequestError("The Content-Type of a multipart form needs exactly one `boundary`.")
    return b"--" + boundary.encode()


def remove_model(form: bytes, delimiter: bytes, is_strict: bool) -> tuple[bytes, str | None]:
    """Return `form` without its `model` fields, and the value of the last one.

    If `is_strict`, `form` is complete, and a part whose name cannot be read raises RequestError:
    the provider might read it as `model`.
    """
    preamble, *parts = form.split(delimiter)
    kept_parts, model = [preamble], None
    for index, part in enumerate(parts):
        is_last, name = index == len(parts) - 1, None
        head = _PART_HEAD.match(part)
        if head and head[1].lower().count(b"content-disposition") == 1:
            disposition = _DISPOSITION.search(head[1])
            name = disposition[2].lower() if disposition else None
        if is_strict and not (part.strip() == b"--" if is_last else name):
            raise RequestError(f"Part {index} of the multipart form has no valid field name.")
        if head and name == b"model" and not is_last:
            model = part[head.end() :].removesuffix(b"\r\n").decode(errors="replace")
        else:
            kept_parts.append(part)
    return delimiter.join(kept_parts), model


def prepend_model(form: bytes, delimiter: bytes, model: str) -> bytes:
    part = b'\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n' % model.encode()
    return form.replace(delimiter, delimiter + part + delimiter, 1)

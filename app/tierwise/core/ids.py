"""Request ids. They sort by time, so a range of ids is a range of time."""

import random
import re

_ID_PATTERN = re.compile(r"tw_[0-9a-f]{27}")


def get_first_id_at(seconds: float) -> str:
    return f"tw_{int(max(seconds, 0) * 1000):011x}"


def generate_id(seconds: float) -> str:
    # An id is not a credential, so it need not be unpredictable.
    return f"{get_first_id_at(seconds)}{random.getrandbits(64):016x}"


def is_id(text: str) -> bool:
    return _ID_PATTERN.fullmatch(text) is not None

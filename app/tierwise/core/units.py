"""Durations in seconds, and text sizes in bytes."""

HOUR_S = 3600
DAY_S = 24 * HOUR_S


def count_text_bytes(text: str | None) -> int:
    """The larger of the text's UTF-8 size and an upper bound on its size in memory."""
    if not text or text.isascii():
        return len(text or "")
    encoded = text.encode(errors="surrogatepass")
    # One code point above U+FFFF makes Python store every character of the string in four bytes.
    has_astral_character = any(lead_byte in encoded for lead_byte in range(0xF0, 0xF5))
    return max(len(encoded), len(text) * (4 if has_astral_character else 2))

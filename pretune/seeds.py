"""Seeds that depend on what they are for, never on what ran before."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Return a 32-bit seed that is the same for the same parts in every process."""
    text = "/".join(map(str, parts))  # a file's name need not be valid UTF-8
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:4])

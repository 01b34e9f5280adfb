"""Names a camera's address in messages and logs."""

import re


def without_secrets(url: str) -> str:
    """Keeps only the scheme and the host, as cameras also take passwords in the path and the query."""
    scheme, _, rest = url.partition("://")
    authority, *later = re.split(r"[/?#]", rest, maxsplit=1)
    # An @ after the first /, ? or # may end a password, so then even the host is hidden.
    return f"{scheme}://{'...' if '@' in ''.join(later) else authority.rpartition('@')[2]}"

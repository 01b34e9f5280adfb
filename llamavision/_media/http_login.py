"""Answers a server's demand for a password, with Digest or with Basic authentication."""

import base64
import hashlib
import secrets
from collections.abc import Sequence
from urllib.request import parse_http_list

_HASHES = {"MD5": "md5", "SHA-256": "sha256"}


def authorization(challenges: Sequence[str], login: bytes, target: str) -> str | None:
    """The Authorization header for a GET of `target`, or None if no challenge can be met.

    `challenges` are the server's WWW-Authenticate headers, and `login` is `user:password`. Digest is
    preferred, because it does not send the password.
    """
    offers = [challenge.strip().partition(" ") for challenge in challenges]
    for scheme, _, parameters in offers:
        if scheme.lower() == "digest" and (header := _digest(_parse(parameters), login, target)):
            return header
    if not offers or any(scheme.lower() == "basic" for scheme, _, _ in offers):
        return f"Basic {base64.b64encode(login).decode()}"
    return None


def _parse(parameters: str) -> dict[str, str]:
    pairs = (item.partition("=") for item in parse_http_list(parameters))
    return {name.strip().lower(): value.strip().strip('"') for name, _, value in pairs}


def _digest(challenge: dict[str, str], login: bytes, target: str) -> str | None:
    """As in RFC 7616. urllib's own handler lacks SHA-256, session keys, and passwords beyond ASCII."""
    algorithm = challenge.get("algorithm", "MD5")
    hash_name = _HASHES.get(algorithm.upper().removesuffix("-SESS"))
    protections = challenge.get("qop", "").replace(",", " ").split()
    if not hash_name or (protections and "auth" not in protections):
        return None

    def hashed(*parts: str) -> str:
        return hashlib.new(hash_name, ":".join(parts).encode("latin-1")).hexdigest()

    user, _, password = login.decode("latin-1").partition(":")  # Latin-1 keeps the bytes, as in a header
    realm, nonce, cnonce = challenge.get("realm", ""), challenge.get("nonce", ""), secrets.token_hex(8)
    key = hashed(user, realm, password)
    if algorithm.upper().endswith("-SESS"):
        key = hashed(key, nonce, cnonce)
    counting = ["00000001", cnonce, "auth"] if protections else []
    response = hashed(key, nonce, *counting, hashed("GET", target))

    quoted = {"username": user, "realm": realm, "nonce": nonce, "uri": target, "response": response}
    quoted |= {"opaque": challenge["opaque"]} if "opaque" in challenge else {}
    fields = [f"{name}={_quote(value)}" for name, value in quoted.items()] + [f"algorithm={algorithm}"]
    fields += ["qop=auth", "nc=00000001", f'cnonce="{cnonce}"'] if protections else []
    return f"Digest {', '.join(fields)}"


def _quote(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'

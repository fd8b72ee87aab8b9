"""Who may call: whoever has the right token or, if none is set, programs on this machine."""

import base64
import binascii
import hashlib
import hmac
import re

from starlette.exceptions import HTTPException

from nccl_tuner.access import JOB_ROUTES, Tokens

Headers = dict[bytes, bytes]

_JOB_PATHS = frozenset((*JOB_ROUTES, "/metrics"))
_LOOPBACK = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_MATCHES_NOTHING = b""  # No digest is empty.


class Authoriser:
    def __init__(self, tokens: Tokens) -> None:
        self._has_tokens = bool(tokens)
        self._job_digest = _digest(tokens.job.encode()) if tokens.job else _MATCHES_NOTHING
        self._admin_digest = _digest(tokens.admin.encode()) if tokens.admin else _MATCHES_NOTHING

    def check(self, method: str, path: str, headers: Headers) -> None:
        """Raises `HTTPException` unless the request may go ahead."""
        if self._has_tokens:
            self._check_token(path, headers)
        else:
            _refuse_other_sites(method, headers)

    def _check_token(self, path: str, headers: Headers) -> None:
        # A browser resends Basic credentials for any site that asks, so they open only pages, which change nothing.
        is_page = path == "/" or path.startswith("/workloads/")
        given = _digest(_token_in(headers, accept_basic=is_page).strip())
        is_admin = hmac.compare_digest(given, self._admin_digest)
        is_job = hmac.compare_digest(given, self._job_digest)
        if is_admin or (is_job and path in _JOB_PATHS):
            return
        if is_job and not is_page:
            raise HTTPException(403, "this needs the admin token, TUNER_ADMIN_TOKEN")
        needed = "TUNER_TOKEN" if path in _JOB_PATHS else "TUNER_ADMIN_TOKEN"
        challenge = {"WWW-Authenticate": 'Basic realm="nccl-tuner"' if is_page else "Bearer"}
        raise HTTPException(401, f"the token is missing or wrong: send the service's {needed}", challenge)


def _refuse_other_sites(method: str, headers: Headers) -> None:
    """With no token, only the browser stands between any web page and this port."""
    host = headers.get(b"host", b"localhost")
    if not _LOOPBACK.fullmatch(host):
        raise HTTPException(403, "Host: without tokens, the service answers only to localhost")
    if method == "GET":
        return
    own_origin = b"http://" + host
    if headers.get(b"origin", own_origin) != own_origin:
        raise HTTPException(403, "Origin: without tokens, other sites may not call the service")
    content_type = headers.get(b"content-type", b"application/json")
    if not content_type.lower().startswith(b"application/json"):
        raise HTTPException(422, "Content-Type: must be application/json")


def _token_in(headers: Headers, accept_basic: bool) -> bytes:
    """Empty if there is none."""
    scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials
    if scheme.lower() == b"basic" and accept_basic:
        return _basic_password(credentials)
    return b""


def _basic_password(credentials: bytes) -> bytes:
    try:
        _, _, password = base64.b64decode(credentials).partition(b":")
    except binascii.Error:
        return b""
    return password


def _digest(token: bytes) -> bytes:
    """Digests have one length, so comparing them gives away nothing of a token's."""
    return hashlib.sha256(token).digest()

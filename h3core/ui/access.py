"""Keep everybody out but the user who has the printed address, and keep other sites from acting for that user."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from flask import Flask, Response, request

from h3core.ui.folder import Refused

PAGES = "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; form-action 'self'"
FILES = "default-src 'none'; img-src 'self' data:; media-src 'self'; style-src 'unsafe-inline'"  # they run no script
NO_TOKEN = (
    "This page needs the address that `h3core ui` printed, with its token. If the server was restarted, open its new "
    "address in another tab, and then try again here."
)


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := address_of(host)) and address.is_loopback)


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def guard(app: Flask, token: str, host: str, names: Sequence[str]) -> None:
    """Check every request. `host` is what the server listens on, and `names` are further names that it may go by."""
    known = {name.lower() for name in (host, *names)}

    def cookie() -> str:
        return f"h3core-{request.environ['SERVER_PORT']}"  # a browser shares its cookies among ports

    def is_token(given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(errors="replace"), token.encode())

    @app.before_request
    def check() -> None:
        # Another site can point its own name at this machine, but it cannot go by a bare address.
        name = urlsplit(f"//{request.host}").hostname or ""
        if not (is_loopback(name) or name in known or (address_of(name) and not is_loopback(host))):
            raise Refused(f"This server does not go by the name {name!r}. To allow it, give --allow-host.", 403)
        is_foreign = request.origin and request.origin.partition("://")[2].lower() != request.host.lower()
        is_navigation = request.method == "GET" and request.headers.get("Sec-Fetch-Dest", "document") == "document"
        if is_foreign or (
            request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not is_navigation
        ):
            raise Refused("This request comes from another site.", 403)
        if not (is_token(request.args.get("token")) or is_token(request.cookies.get(cookie()))):
            raise Refused(NO_TOKEN, 403)

    @app.after_request
    def protect(response: Response) -> Response:
        if is_token(request.args.get("token")) and response.status_code != 403:
            response.set_cookie(cookie(), token, httponly=True, samesite="Lax")
        is_ours = not request.path.startswith(("/files/", "/clip/")) and response.status_code != 403
        response.headers["Content-Security-Policy"] = f"{PAGES if is_ours else FILES}; frame-ancestors 'self'"
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Referrer-Policy"] = "same-origin"
        response.headers.setdefault("Cache-Control", "no-store")
        return response

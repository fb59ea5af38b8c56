"""Build the web application, and serve it."""

from __future__ import annotations

import errno
import logging
import secrets
import socket
import webbrowser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flask import Flask, render_template, request, url_for
from werkzeug.exceptions import HTTPException
from werkzeug.serving import make_server

from h3core.engine.planning.time.estimate import span
from h3core.errors import ConfigError, H3Error
from h3core.evaluation.pages import duration
from h3core.ui import dataset_pages, run_pages, uploads
from h3core.ui.access import guard, is_loopback
from h3core.ui.folder import Refused
from h3core.ui.site import Site, site

logger = logging.getLogger(__name__)

USUAL_PORT = 8733
LABELS = {"--comfyui": "ComfyUI's folder", "--hours": "Hours", "--trigger": "Trigger words", "--language": "Language"}
LABELS |= {"--frames": "Most frames", "--speech-model": "Speech model", "--describe-model": "Picture model"}
MOST_FORM_BYTES = 8 * 2**20


def make_app(
    root: Path, token: str, environment: Mapping[str, str], host: str = "127.0.0.1", names: Sequence[str] = ()
) -> Flask:
    """Make the application for a folder, which must be the working folder. Its commands get the `environment`."""
    app = Flask(__name__)
    app.config.update(MAX_CONTENT_LENGTH=uploads.MOST_GIB * 2**30, MAX_FORM_MEMORY_SIZE=MOST_FORM_BYTES)
    app.extensions["h3core"] = own = Site(root, environment)
    guard(app, token, host, names)
    app.register_blueprint(dataset_pages.pages)
    app.register_blueprint(run_pages.pages)
    app.register_error_handler(Exception, explain)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.finalize = lambda value: readable(value) if type(value) is str else value
    app.jinja_env.filters |= {"duration": duration, "with_labels": with_labels, "span": lambda pair: span(*pair)}
    app.jinja_env.filters["file_url"] = lambda path: url_for("runs.file", name=site().folder.name_of(path))
    app.jinja_env.globals["root"] = own.folder.root
    return app


def readable(text: str) -> str:
    """Replace what is not valid text, as a file's name may have it."""
    return text.encode(errors="replace").decode()


def with_labels(message: str) -> str:
    """Name the page's field where a command's error starts with its flag."""
    flag, _, problem = message.partition(": ")
    problem = problem.replace("Name the card, as in --gpu rtx4090", "Choose a card to plan for")
    return f"{LABELS[flag]}: {problem}" if flag in LABELS else message


def explain(error: Exception) -> tuple[Any, int]:
    """Answer with what went wrong: as a page if the browser asked for one, and otherwise as JSON."""
    status, message, more = 400, str(error), {}
    if isinstance(error, Refused):
        status, more = error.status, error.more
    elif isinstance(error, HTTPException):
        status, message = error.code or 400, error.description or error.name
    elif isinstance(error, OSError):
        is_full = error.errno in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", None))
        status, message = (
            (507, "Not saved: the disk is full. Free some space, and try again.") if is_full else (500, message)
        )
    elif not isinstance(error, H3Error):
        logger.exception("The request for %s failed.", request.path)
        status, message = 500, f"h3core failed ({error!r}). The terminal has the whole error."
    if request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
        return render_template("denied.html" if status == 403 else "error.html", message=message), status
    return {"error": message, **more}, status


def listening(host: str, port: int | None) -> socket.socket:
    """Open the port that the user gave. Without one, open the usual port, or any other if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except (OSError, OverflowError) as error:
        if port is None:
            return listening(host, 0)
        raise ConfigError("--port", f"cannot listen on {host}, port {port} ({error}). Choose another.") from None


def serve(
    root: Path, environment: Mapping[str, str], host: str, port: int | None, names: Sequence[str], opens_browser: bool
) -> None:
    token = secrets.token_urlsafe(24)
    with listening(host, port) as listener:
        port = listener.getsockname()[1]
        app = make_app(root, token, environment, host, names)
        server = make_server(host, port, app, threaded=True, fd=listener.fileno())
        logging.getLogger("werkzeug").setLevel(logging.ERROR)  # or it would print each address, with the token
        shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        address = f"http://{shown}:{port}/?token={token}"
        print(f"The page for {root} is at:\n\n  {address}\n\nCtrl-C closes it. Runs go on without it.", flush=True)
        if not is_loopback(host):
            logger.warning("Other machines can reach the page, and nothing is encrypted. An SSH tunnel is safer.")
        logging.getLogger("h3core").setLevel(logging.ERROR)  # the page shows the warnings
        if opens_browser:
            webbrowser.open(address)
        server.serve_forever()

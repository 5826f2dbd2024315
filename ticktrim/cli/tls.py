"""The TLS options of the commands that call a server."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from ticktrim.client.channel import Tls

CaOption = Annotated[Path | None, Option(help="Use TLS, and trust this authority (PEM).")]
CertOption = Annotated[Path | None, Option(help="The client's certificate, for mutual TLS.")]
KeyOption = Annotated[Path | None, Option(help="The client's key, for mutual TLS.")]


def client_tls(ca: Path | None, cert: Path | None, key: Path | None) -> "Tls | None":
    """None, for a plain connection, unless one of the options was given."""
    from ticktrim.client.channel import Tls

    return Tls(ca, cert, key) if ca or cert or key else None

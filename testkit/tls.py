"""Certificates for loopback."""

import subprocess


def self_signed(folder, name):
    """Writes NAME.pem and NAME.key. The certificate is its own authority."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()  # noqa: SIM905
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
    subprocess.run([*command, *names, *files], check=True, capture_output=True)

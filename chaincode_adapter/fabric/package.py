"""The chaincode package: it holds no code, only how a peer reaches the running service."""

import gzip
import hashlib
import io
import json
import tarfile
from collections.abc import Mapping

LABEL = "dppfl"


def build_package(address: str, authority: bytes, certificate: bytes, key: bytes) -> bytes:
    """A package for a peer that dials `address` with this TLS certificate and key."""
    connection = {
        "address": address,
        "dial_timeout": "3s",
        "tls_required": True,
        "client_auth_required": True,
        "root_cert": authority.decode(),
        "client_cert": certificate.decode(),
        "client_key": key.decode(),
    }
    return _archive(
        {
            "metadata.json": json.dumps({"type": "ccaas", "label": LABEL}).encode(),
            "code.tar.gz": _archive({"connection.json": json.dumps(connection).encode()}),
        }
    )


def package_id(package: bytes) -> str:
    return f"{LABEL}:{hashlib.sha256(package).hexdigest()}"


def _archive(files: Mapping[str, bytes]) -> bytes:
    """Free of times, so that the same inputs give the same package id."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return gzip.compress(buffer.getvalue(), mtime=0)

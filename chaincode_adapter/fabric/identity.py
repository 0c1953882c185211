"""A Fabric identity, read from a standard MSP folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, utils
from fabric_protos.msp import identities_pb2

from dppfl.schemas.errors import InputError

SigningKey = ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey


def read_pem(path: Path, purpose: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {purpose} {path}: {error.strerror}") from error
    if b"-----BEGIN " not in content:
        raise InputError(f"{purpose} {path} is not a PEM file")
    return content


def read_certificate(path: Path, purpose: str) -> x509.Certificate:
    content = read_pem(path, purpose)
    try:
        return x509.load_pem_x509_certificate(content)
    except ValueError as error:
        raise InputError(f"{purpose} {path} holds no readable certificate") from error


@dataclass(frozen=True)
class FabricIdentity:
    creator: bytes  # The organisation and certificate, as Fabric's messages carry them.
    _key: SigningKey

    @classmethod
    def load(cls, organisation: str, msp: Path) -> Self:
        certificates = _files(msp / "signcerts")
        if not certificates:
            raise InputError(f"{msp} is not a user's MSP folder: signcerts/ holds no certificate")
        certificate = read_certificate(certificates[0], "the MSP certificate")
        creator = identities_pb2.SerializedIdentity(
            mspid=organisation, id_bytes=certificate.public_bytes(serialization.Encoding.PEM)
        )
        return cls(creator.SerializeToString(), _key_of(certificate, msp / "keystore"))

    def sign(self, message: bytes) -> bytes:
        if isinstance(self._key, ed25519.Ed25519PrivateKey):
            return self._key.sign(message)
        r, s = utils.decode_dss_signature(self._key.sign(message, ec.ECDSA(hashes.SHA256())))
        # Of the two valid forms of a signature, Fabric takes only the one with the lower s.
        return utils.encode_dss_signature(r, min(s, self._key.curve.group_order - s))


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_file())


def _key_of(certificate: x509.Certificate, keystore: Path) -> SigningKey:
    # Enrolling again leaves the old keys in the folder, so the certificate picks among them.
    for path in _files(keystore):
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except OSError as error:
            raise InputError(f"cannot read the MSP key {path}: {error.strerror}") from error
        except (ValueError, TypeError, UnsupportedAlgorithm):
            continue
        if isinstance(key, SigningKey) and key.public_key() == certificate.public_key():
            return key
    raise InputError(
        f"{keystore} holds no unencrypted ECDSA or Ed25519 key for the certificate in signcerts/"
    )

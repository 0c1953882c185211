"""What an agent shows to its broker, and what a failed TLS handshake means."""

import ssl
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from dppfl.bus.address import Address, Endpoint
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.bus import BusSettings

# The TLS alerts by which a server turns down a client's certificate, or the lack of one.
_REFUSALS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "DECRYPT_ERROR", "ACCESS_DENIED")


class Credentials:
    """Read and checked at once, so that a wrong file is named before anything connects."""

    def __init__(self, address: Address, settings: BusSettings) -> None:
        self._settings = settings
        self.username = settings.username
        self.password = _password(settings)
        self.name = settings.username  # How the broker knows us: by login, or by certificate.
        self.tls: ssl.SSLContext | None = None
        if (settings.certificate_file is None) != (settings.key_file is None):
            raise InputError("certificate_file and key_file must be set together")
        if address.uses_tls:
            self.tls = _trusting(settings.ca_file)
            # Or an agent named like the broker could pose as it, under the same authority.
            self.tls.hostname_checks_common_name = False
            if settings.certificate_file:
                self._present(self.tls, settings.certificate_file)
        elif settings.ca_file or settings.certificate_file:
            raise InputError(
                f"certificates are set, but {address} is plain: use {address.scheme}s://"
            )

    def _present(self, tls: ssl.SSLContext, certificate_file: str) -> None:
        key_file = self._settings.key_file
        try:
            certificate = x509.load_pem_x509_certificate(Path(certificate_file).read_bytes())
            # Without a password, OpenSSL would prompt for one if the key were encrypted.
            tls.load_cert_chain(certificate_file, key_file, password="")
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot use the certificate {certificate_file} with the key {key_file}: {error}"
            ) from None
        if (end := certificate.not_valid_after_utc) < datetime.now(UTC):
            raise InputError(
                f"the certificate {certificate_file} expired on {end:%Y-%m-%d %H:%M} UTC"
            )
        for name in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME):
            self.name = self.username or str(name.value)

    def raise_if_refused(self, error: BaseException, endpoint: Endpoint) -> None:
        """Tell a certificate that will never be accepted from an outage that may pass."""
        cause = root_cause(error, ssl.SSLError)
        if isinstance(cause, ssl.SSLCertVerificationError):
            trusted = self._settings.ca_file or "the system's authorities"
            raise InputError(
                f"the certificate of the broker at {endpoint} fails against {trusted}: "
                f"{cause.verify_message}"
            ) from None
        reason = str(getattr(cause, "reason", "")) if isinstance(cause, ssl.SSLError) else ""
        if reason == "WRONG_VERSION_NUMBER":
            raise InputError(f"the broker at {endpoint} does not speak TLS") from None
        if any(refusal in reason for refusal in _REFUSALS):
            shown = self._settings.certificate_file
            what = f"refused the certificate {shown}" if shown else "asks for a client certificate"
            raise InputError(f"the broker at {endpoint} {what} ({reason.lower()})") from None


def root_cause(error: BaseException, stop_at: type[BaseException]) -> BaseException:
    """The client libraries wrap the error that says what happened."""
    while not isinstance(error, stop_at) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


def _trusting(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"cannot read authorities from {ca_file}: {error}") from None


def _password(settings: BusSettings) -> str | None:
    if (settings.username is None) != (settings.password_file is None):
        raise InputError("username and password_file must be set together")
    if settings.password_file is None:
        return None
    try:
        return Path(settings.password_file).read_text(encoding="utf-8-sig").rstrip("\r\n")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(
            f"cannot read the password in {settings.password_file}: {reason}"
        ) from None

"""TLS. A site trusts the one certificate in its invitation, whatever name or address it reaches the server by."""

import datetime
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def self_signed() -> bytes:
    """A new key and its certificate, as one PEM file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "sb3-frl server")])
    year = datetime.timedelta(days=365)  # of slack, for sites whose clocks are wrong
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - year).not_valid_after(now + 20 * year)
    builder = builder.add_extension(x509.BasicConstraints(False, None), critical=True)
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


def server_context(certificate: Path, key: Path | None) -> tuple[ssl.SSLContext, str]:
    """The context, and the certificate for the invitations."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_2, 0
    try:
        context.load_cert_chain(certificate, key, password=b"")
        return context, x509.load_pem_x509_certificates(certificate.read_bytes())[0].public_bytes(_PEM).decode()
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot use the certificate {certificate} with the key {key or 'in it'} ({error}): "
            "both must be PEM files that belong together, and the key must have no password"
        ) from None


def site_context(certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_2, False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context

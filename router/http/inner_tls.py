"""Keeps this machine's other users away from Dynamo's HTTP port, which checks no API key.

A client certificate is the only check that Dynamo has. It cannot listen on a Unix socket, and it
would list secret paths in its own `/openapi.json`.
"""

import datetime
import ipaddress
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class InnerTls:
    """One self-signed certificate for both ends. It and its key exist only in our memory."""

    def __init__(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=splitserve")
        loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, *always)
            .add_extension(loopback, critical=False)
            .sign(key, hashes.SHA256())
        )
        pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        descriptor = os.memfd_create("inner-tls")
        os.write(descriptor, certificate.public_bytes(pem))
        os.write(descriptor, key.private_bytes(pem, pkcs8, serialization.NoEncryption()))
        self.path = f"/proc/self/fd/{descriptor}"
        self.client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.client.load_verify_locations(self.path)
        self.client.load_cert_chain(self.path)

"""A site's connection to the server. It only connects outwards, and reads no more than it expects."""

import contextlib
import ipaddress
import ssl
import urllib.request

import httpx

from sb3_frl.network import protocol
from sb3_frl.network.certificates import site_context
from sb3_frl.network.invitations import Invitation
from sb3_frl.network.protocol import FromServer, FromSite, Refusal

#: The terms hold the spaces, whose bounds can be long.
_LINE_BYTES = 8_000_000
_TIMEOUT = {"timeout": httpx.Timeout(protocol.POLL_SECONDS + 20, connect=15).as_dict()}


class RefusedError(ValueError):
    """The server will not have this site, or the site will not have this server. Trying again does not help."""


class WrongCertificateError(RefusedError):
    pass


def _proxy(host: str) -> str | None:
    """The one that HTTPS_PROXY names, unless NO_PROXY has the host or it is this machine."""
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return None
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get("https")
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


def _because_of_certificate(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ssl.SSLCertVerificationError) or _because_of_certificate(error.__cause__ or error.__context__)
    )


class Client:
    def __init__(self, invitation: Invitation) -> None:
        self._address = address = invitation.address
        try:
            self._url, context = httpx.URL(address).join(protocol.PATH), site_context(invitation.certificate)
        except httpx.InvalidURL, ssl.SSLError, ValueError, TypeError:
            raise ValueError("The invitation's address or certificate is damaged: copy it again") from None
        if self._url.scheme != "https" or not self._url.host:
            raise ValueError(f"The server's address must have the form https://HOST:PORT, not {address!r}")
        self._headers = {"authorization": f"Bearer {invitation.secret}"}
        # Below httpx's Client, which would keep a server's cookies without limit.
        proxy, limits = _proxy(self._url.host), httpx.Limits(keepalive_expiry=30)
        self._http = httpx.HTTPTransport(verify=context, limits=limits, proxy=proxy)
        #: The most bytes of arrays that a response may have.
        self.payload_bytes = 0

    def _post(self, content: bytes) -> tuple[int, bytes]:
        request = httpx.Request("POST", self._url, headers=self._headers, content=content, extensions=_TIMEOUT)
        response, body = self._http.handle_request(request), bytearray()
        try:
            for chunk in response.iter_raw():
                body += chunk
                if len(body) > _LINE_BYTES + self.payload_bytes:
                    raise RefusedError(f"{self._address} sent more than its model can need: do not trust it")
        finally:
            response.close()
        return response.status_code, bytes(body)

    def send(self, message: FromSite, payload: bytes = b"") -> tuple[FromServer, bytes]:
        """The answer, which is a `Refusal` for a late result. Raises ConnectionError if another try may help."""
        try:
            status, body = self._post(protocol.pack(message, payload))
        except httpx.TransportError as error:
            if _because_of_certificate(error):
                raise WrongCertificateError(
                    f"The certificate of {self._address} is not the invitation's, or has expired, so nothing was sent: "
                    "check the address, or ask the operator for a new invitation"
                ) from None
            raise ConnectionError(protocol.printable(str(error)) or type(error).__name__) from None
        if status in (408, 429) or status >= 500:
            raise ConnectionError(f"HTTP status {status}")
        answer, payload = protocol.unpack(body, protocol.FROM_SERVER, _LINE_BYTES)
        if status not in (200, 409):
            reason = answer.reason if isinstance(answer, Refusal) else f"HTTP status {status}"
            raise RefusedError(f"{self._address} refused this site ({reason}): ask its operator")
        return answer, payload

    def close(self) -> None:
        self._http.close()

"""Training across real sites over HTTPS: `serve` a model, `join` it from each site, `invite` and `revoke` sites."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from sb3_frl import extras

if not all(map(find_spec, ("fastapi", "uvicorn", "httpx", "safetensors", "cryptography", "jinja2"))):
    raise extras.missing("Training over a network", "network")

if TYPE_CHECKING:
    from sb3_frl.network.client import RefusedError as RefusedError
    from sb3_frl.network.roster import invite as invite
    from sb3_frl.network.roster import revoke as revoke
    from sb3_frl.network.service import serve as serve
    from sb3_frl.network.site import join as join
    from sb3_frl.network.terms import Limits as Limits
    from sb3_frl.sources.base import SpacesOnly as SpacesOnly

# Names load on first use, so that `invite` and `revoke` do not wait for torch, nor a site for FastAPI.
_HOMES = {
    "serve": "network.service",
    "join": "network.site",
    "invite": "network.roster",
    "revoke": "network.roster",
    "Limits": "network.terms",
    "RefusedError": "network.client",
    "SpacesOnly": "sources.base",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"sb3_frl.{_HOMES[name]}"), name)

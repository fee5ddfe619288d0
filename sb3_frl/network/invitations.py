"""An invitation: all that a site needs to reach the server, to recognise it, and to say who it is."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from sb3_frl.storage.files import write_atomically


def write_private(path: Path, content: bytes) -> None:
    """For the owner only. The folder is closed to others first, so they never get to see the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    write_atomically(path, content)
    path.chmod(0o600)


def hash_of(secret: str) -> str:
    """Secrets are 256 random bits, so a plain hash is as hard to reverse as a slow one."""
    return hashlib.sha256(secret.encode()).hexdigest()


class Invitation(pydantic.BaseModel, frozen=True):
    protocol: Literal[1] = 1
    #: Tells one server's folder from another's.
    run: str
    agent: pydantic.NonNegativeInt
    address: str
    certificate: str
    secret: Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9_-]+$", repr=False)]

    @classmethod
    def read(cls, path: str | os.PathLike) -> Self:
        try:
            return cls.model_validate_json(Path(path).read_text("utf-8-sig"))
        except pydantic.ValidationError, UnicodeError:
            raise ValueError(
                f"{path} is no invitation that this sb3-frl can read: copy it again from the server's folder"
            ) from None

    def write(self, path: Path) -> None:
        write_private(path, self.model_dump_json(indent=1).encode())

"""Who may take part: a file of hashes in the server's folder. A running server follows changes to it."""

import contextlib
import functools
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock
import pydantic

from sb3_frl import limits
from sb3_frl.network.invitations import Invitation, hash_of, write_private


class Seat(pydantic.BaseModel):
    """The site that has one agent id."""

    #: None once it is revoked.
    secret_hash: str | None
    #: It was invited during the run, and the model has yet to make room for it.
    is_newcomer: bool = False
    #: The rounds of the last finished model that it has stored.
    has_model: int | None = None


class Roster(pydantic.BaseModel):
    run: str
    address: str = ""
    port: int = 0
    certificate: str = ""
    operator_hash: str = ""
    #: Why the model can take no more agents, if it cannot.
    why_full: str = ""
    #: By agent id.
    seats: list[Seat] = []

    @functools.cached_property
    def agents(self) -> dict[str, int]:
        """By the hash of their secret."""
        return {seat.secret_hash: agent for agent, seat in enumerate(self.seats) if seat.secret_hash}

    def is_invited(self, agent: int) -> bool:
        return agent < len(self.seats) and self.seats[agent].secret_hash is not None


class RosterFile:
    def __init__(self, folder: str | os.PathLike) -> None:
        self.folder, self.private = Path(folder), Path(folder, "private")
        self.path, self.operator_secret = self.private / "roster.json", self.private / "operator-secret.txt"
        self._known: tuple[tuple[int, ...], Roster] | None = None

    def _read(self) -> Roster:
        try:
            return Roster.model_validate_json(self.path.read_bytes())
        except pydantic.ValidationError:
            raise ValueError(f"{self.path} is damaged: restore it, or delete it to invite all sites anew") from None

    def current(self) -> Roster:
        """As it is on disk at this moment."""
        status = self.path.stat()
        stamp = status.st_ino, status.st_mtime_ns, status.st_size
        if self._known is None or self._known[0] != stamp:
            self._known = stamp, self._read()
        return self._known[1]

    @contextlib.contextmanager
    def editing(self, create: bool = False) -> Iterator[Roster]:
        if not (create or self.path.exists()):
            raise ValueError(f"{self.folder} is no server's folder: name the one that serve was given")
        with filelock.FileLock(self.private / "roster.lock"):
            roster = self._read() if self.path.exists() else Roster(run=secrets.token_hex(16))
            yield roster
            write_private(self.path, roster.model_dump_json().encode())

    def invitation(self, agent: int) -> Path:
        return self.folder / "invitations" / f"site-{agent:04}.json"

    def issue(self, roster: Roster, agent: int, is_newcomer: bool) -> None:
        """Give a vacant id, or the next new one, a secret and an invitation."""
        secret = secrets.token_urlsafe(32)
        common = roster.model_dump(include={"run", "address", "certificate"})
        Invitation(agent=agent, secret=secret, **common).write(self.invitation(agent))
        roster.seats[agent : agent + 1] = [Seat(secret_hash=hash_of(secret), is_newcomer=is_newcomer)]

    def prepare(self, n_agents: int, port: int, address: str, certificate: str, why_full: str) -> None:
        """Make what a starting server lacks. Invitations that are still in the folder follow a change of address."""
        with self.editing(create=True) as roster:
            moved = {"address": address, "certificate": certificate}
            if (roster.address, roster.certificate) != (address, certificate):
                for path in filter(Path.exists, map(self.invitation, range(len(roster.seats)))):
                    Invitation.read(path).model_copy(update=moved).write(path)
            roster.port, roster.address, roster.certificate, roster.why_full = port, address, certificate, why_full
            for agent in range(len(roster.seats), n_agents):
                self.issue(roster, agent, is_newcomer=False)
            for seat in roster.seats[n_agents:]:
                seat.is_newcomer = True
            if not (roster.operator_hash and self.operator_secret.exists()):
                write_private(self.operator_secret, f"{(secret := secrets.token_urlsafe(32))}\n".encode())
                roster.operator_hash = hash_of(secret)


def invite(folder: str | os.PathLike) -> Path:
    """Invite one more site, whether or not the server is running. Returns its invitation.

    It gets the lowest revoked agent id, or else a new one.
    """
    file = RosterFile(folder)
    with file.editing() as roster:
        agent = next(agent for agent in range(len(roster.seats) + 1) if not roster.is_invited(agent))
        if agent == len(roster.seats) and roster.why_full:
            raise ValueError(f"No agent can be added, because {roster.why_full}: revoke one, and invite again")
        limits.AGENTS.check(agent + 1)
        file.issue(roster, agent, is_newcomer=True)
    return file.invitation(agent)


def revoke(folder: str | os.PathLike, agent: int) -> None:
    """Refuse this agent's secret from now on. It counts as absent until another site is invited in its place."""
    file = RosterFile(folder)
    with file.editing() as roster:
        if not 0 <= agent < len(roster.seats):
            raise ValueError(f"There is no agent {agent}: the ids go from 0 to {len(roster.seats) - 1}")
        roster.seats[agent] = Seat(secret_hash=None)
        file.invitation(agent).unlink(missing_ok=True)

"""The messages and their bytes: one line of JSON, then any arrays as safetensors. Nothing that is read is trusted."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
import safetensors
import safetensors.numpy
from pydantic import AfterValidator, Field, TypeAdapter

from sb3_frl.federation.metrics import MOST_NAMES, NAME_LENGTH

VERSION = 1
PATH = f"/v{VERSION}/exchange"
#: The server answers within this many seconds, with `Wait` if it has nothing else.
POLL_SECONDS = 20.0
#: The most bytes of a site's line of JSON, and the most characters of its text.
LINE_BYTES, TEXT_LENGTH = 8192, 300
#: The most bytes that safetensors may spend on describing one array.
_BYTES_PER_NAME = 512

#: The dtype and the shape of each array of a message.
Layout = Mapping[str, tuple[np.dtype, tuple[int, ...]]]


class MalformedError(ValueError):
    """The bytes are no message of this protocol."""


def printable(text: str, most: int = TEXT_LENGTH) -> str:
    """One short line, with nothing that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in text[:most]).strip()


Text = Annotated[str, AfterValidator(printable)]
Count = Annotated[int, Field(ge=0, lt=2**40)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Named = Annotated[dict[Annotated[str, Field(max_length=NAME_LENGTH)], Number], Field(max_length=MOST_NAMES)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class Message(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, ser_json_inf_nan="constants")


class _FromSite(Message):
    #: Only compared with the id that belongs to the secret.
    agent: Count


class Hello(_FromSite):
    kind: Literal["hello"] = "hello"
    name: Text = ""


class Ready(_FromSite):
    kind: Literal["ready"] = "ready"


class Result(_FromSite):
    """With the arrays of `result_layout`."""

    kind: Literal["result"] = "result"
    ticket: Digest
    n_steps: Count
    n_episodes: Count = 0
    mean_return: Number = 0.0
    return_deviation: Number = 0.0
    mean_length: Number = 0.0
    #: For logs: the means of those episodes' values from ``info``, and the latest losses and the like by their tags.
    episode_means: Named = {}
    metrics: Named = {}


class Failure(_FromSite):
    kind: Literal["failure"] = "failure"
    cause: Text


class Goodbye(_FromSite):
    """The site has stored the model."""

    kind: Literal["goodbye"] = "goodbye"


class Terms(Message):
    kind: Literal["terms"] = "terms"
    digest: Digest
    model: Literal["FedPG", "Federated"]
    #: As in a saved model.
    settings: dict[str, Any]
    #: The settings that are the operator's own code, which does not travel.
    custom: list[Text]
    #: The values of schedules that are code, at even steps of ``progress_remaining`` from 0 to 1.
    schedules: dict[str, Annotated[list[Number], Field(min_length=2)]]
    #: How each site scales its own rewards, if it does.
    rewards: dict[Literal["gamma", "clip_reward", "epsilon", "variance", "count"], float] | None


class Task(Message):
    """With the arrays of a `Broadcast`."""

    kind: Literal["task"] = "task"
    #: A hash of all the rest. A result counts only for the task with its ticket.
    ticket: Digest
    terms: Digest
    round: Count
    group: Count
    batch_size: Count
    progress: tuple[Share, Share]
    momentum: Share
    #: The last round in which the server used a result of this site, or -1.
    last_used: Annotated[int, Field(ge=-1, lt=2**40)]
    #: For the site's random draws. The seed, which also keys the server's own, is never sent.
    key: Annotated[int, Field(ge=0, lt=2**64)]


class Wait(Message):
    kind: Literal["wait"] = "wait"


class Finished(Message):
    """With the arrays of the trained policy."""

    kind: Literal["finished"] = "finished"
    terms: Digest
    rounds: Count


class Refusal(Message):
    """The body of any response whose status is not 200."""

    kind: Literal["refusal"] = "refusal"
    reason: Text


FromSite = Hello | Ready | Result | Failure | Goodbye
FromServer = Terms | Task | Wait | Finished | Refusal
FROM_SITE: TypeAdapter[FromSite] = TypeAdapter(Annotated[FromSite, Field(discriminator="kind")])
FROM_SERVER: TypeAdapter[FromServer] = TypeAdapter(Annotated[FromServer, Field(discriminator="kind")])


def result_layout(n_parameters: int, n_features: int) -> Layout:
    return {"update": (np.dtype("f4"), (n_parameters,)), "moments": (np.dtype("f8"), (2, n_features))}


def most_bytes(layout: Layout) -> int:
    """The size that a message with these arrays and a short line never exceeds."""
    sizes = [dtype.itemsize * int(np.prod(shape)) + _BYTES_PER_NAME for dtype, shape in layout.values()]
    return LINE_BYTES + sum(sizes)


def pack_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})


def pack(message: Message, payload: bytes = b"") -> bytes:
    return b"\n".join([message.model_dump_json().encode(), payload])


def unpack[T](body: bytes, kinds: TypeAdapter[T], line_bytes: int = LINE_BYTES) -> tuple[T, bytes]:
    """The message, and the bytes of its arrays."""
    line, _, payload = body.partition(b"\n")
    if len(line) > line_bytes:
        raise MalformedError(f"the line of JSON is longer than {line_bytes:,} bytes")
    try:
        return kinds.validate_json(line), payload
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise MalformedError(printable(f"{'.'.join(map(str, first['loc']))} {first['msg']}")) from None


def unpack_arrays(payload: bytes, layout: Layout) -> dict[str, np.ndarray]:
    """Exactly the arrays that the reader expects."""
    if int.from_bytes(payload[:8], "little") > _BYTES_PER_NAME * len(layout):
        raise MalformedError("the description of the arrays is too long")
    try:
        arrays = safetensors.numpy.load(payload)
    except safetensors.SafetensorError, KeyError, ValueError:
        raise MalformedError("the arrays are cut off, or are not safetensors") from None
    if {name: (array.dtype, array.shape) for name, array in arrays.items()} != layout:
        wanted = ", ".join(f"{name} {dtype} {shape}" for name, (dtype, shape) in layout.items())
        raise MalformedError(f"the arrays must be {wanted}")
    return arrays

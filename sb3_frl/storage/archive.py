"""The saved file: an SB3-style zip of ``data`` (JSON) and ``.pth`` files that hold only tensors and numbers."""

import base64
import contextlib
import io
import json
import os
import pickle
import pickletools
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import stable_baselines3
import torch as th

from sb3_frl import limits
from sb3_frl.storage.files import write_atomically
from sb3_frl.version import VERSION

FORMAT_VERSION = 2
#: The memory that a layer costs even if it is empty.
_LAYER_BYTES = 1_000

File = str | os.PathLike | io.BufferedIOBase


def _note_for_sb3(kind: str) -> dict[str, str]:
    """SB3's ``load`` unpickles such an entry before it reads any other, and so stops with this text. We never do."""
    text = (
        f"This file holds a {kind} of sb3-frl. Open it with sb3_frl.{kind}.load. A model's to_sb3() gives one for SB3"
    )
    raising = f"cnumpy.testing\nassert_\n(I00\nV{text}\ntR."
    return {":serialized:": base64.b64encode(raising.encode()).decode()}


def write(path: File, kind: str, data: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """A path with no suffix gets ``.zip``."""
    content = io.BytesIO()
    header = {"format_version": FORMAT_VERSION, "kind": kind, "sb3_frl_version": VERSION}
    header["note_for_sb3"] = _note_for_sb3(kind)
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("data", json.dumps({**header, **data}, indent=1))
        archive.writestr("_stable_baselines3_version", stable_baselines3.__version__)
        for name, value in tensors.items():
            with archive.open(f"{name}.pth", "w", force_zip64=True) as file:
                th.save(value, file)
    limits.ARCHIVE_BYTES.check(content.tell())  # it could not be read again
    if isinstance(path, str | os.PathLike):
        path = Path(path)
        write_atomically(path if path.suffix else path.with_suffix(".zip"), content.getvalue())
    else:
        path.write(content.getvalue())


def read(path: File, *kinds: str, only_data: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data and the tensors of a file of one of the given kinds. ``.zip`` may be left out of a path."""
    if isinstance(path, str | os.PathLike) and not Path(path).is_file() and Path(f"{path}.zip").is_file():
        path = f"{path}.zip"
    try:
        with zipfile.ZipFile(path) as archive:
            limits.ARCHIVE_BYTES.check(sum(entry.file_size for entry in archive.infolist()))
            data = json.loads(archive.read("data"))
            _check_header(path, data, kinds)
            names = [name for name in archive.namelist() if name.endswith(".pth") and not only_data]
            tensors = {name[:-4]: _load_tensors(archive.read(name)) for name in names}
    except (zipfile.BadZipFile, zlib.error, json.JSONDecodeError, KeyError, EOFError, RuntimeError) as error:
        raise ValueError(
            f"{path} is truncated or not a saved model ({type(error).__name__}): copy it again. "
            "If it came from policy.save, open it with the policy's class, as in MlpPolicy.load"
        ) from None
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds more than tensors where only tensors belong: do not trust it") from None
    return data, tensors


def _tensors_in(value: object) -> Iterator[th.Tensor]:
    if isinstance(value, th.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _load_tensors(content: bytes) -> object:
    """Load what ``torch.save`` wrote, unless it would take more memory than it has bytes."""
    with zipfile.ZipFile(io.BytesIO(content)) as inner:
        if sum(entry.file_size for entry in inner.infolist()) > len(content):
            raise pickle.UnpicklingError
        for name in inner.namelist():
            steps = pickletools.genops(inner.read(name)) if name.endswith(".pkl") else []
            if any(step.name == "GLOBAL" and str(named).endswith(" bytearray") for step, named, _ in steps):
                raise pickle.UnpicklingError
    loaded = th.load(io.BytesIO(content), "cpu", weights_only=True)
    if any(tensor.layout != th.strided or tensor.nbytes > len(content) for tensor in _tensors_in(loaded)):
        raise pickle.UnpicklingError
    return loaded


def networks_within(tensors: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Refuse to build networks that are far larger than the tensors which are to fill them."""
    storages = [tensor.untyped_storage() for tensor in _tensors_in(tensors)]
    stored = {storage.data_ptr(): storage.nbytes() for storage in storages}
    refusal = "The saved networks do not fit: the settings describe far larger ones, and cannot change on loading"
    return parameters_within(sum(stored.values()) + _LAYER_BYTES * len(storages), refusal)


@contextlib.contextmanager
def parameters_within(n_bytes: int, refusal: str) -> Iterator[None]:
    """Refuse to build networks that take far more than this.

    Torch registers a parameter before it writes to it, so no memory has been touched by then.
    """
    # Constructors also build layers that they throw away, such as SB3's critic.
    left, thread = 4 * n_bytes + 1_000_000, threading.get_ident()

    def count(_module: th.nn.Module, _name: str, parameter: th.nn.Parameter | None) -> None:
        nonlocal left
        if parameter is not None and threading.get_ident() == thread:
            left -= parameter.nbytes + _LAYER_BYTES
            if left < 0:
                raise ValueError(refusal)

    try:
        with th.nn.modules.module.register_module_parameter_registration_hook(count):
            yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(word in str(error) for word in ("allocate", "overflow")):
            raise
        raise ValueError(refusal) from None


def _check_header(path: File, data: object, kinds: tuple[str, ...]) -> None:
    if not isinstance(data, dict) or not isinstance(data.get("format_version"), int):
        raise ValueError(f"{path} was not saved by sb3-frl: load it with the class that saved it, such as PPO.load")
    if data["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {data['format_version']}, but we read up to {FORMAT_VERSION}: upgrade sb3-frl"
        )
    if data["kind"] not in kinds:
        raise ValueError(f"{path} holds a {data['kind']}: load it with {data['kind']}.load")

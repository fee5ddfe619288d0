"""A video of one test episode, played by several models side by side."""

import contextlib
import dataclasses
import math
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_frl import extras
from sb3_frl.algorithms.evaluation import evaluate
from sb3_frl.algorithms.recipes import EnvRecipe
from sb3_frl.storage.files import require_writable, write_atomically

_SUFFIXES = (".mp4", ".gif")
#: The height of the caption above each model, and the multiple of which H.264 wants a frame's sides, in pixels.
_CAPTION, _BLOCK = 48, 16


class _Frame(NamedTuple):
    #: Compressed: a thousand raw frames can take a gigabyte.
    pixels: bytes
    shape: tuple[int, ...]
    reward_so_far: float


class _Camera(gym.Wrapper):
    """Keeps the frames of the first episode."""

    def __init__(self, env: gym.Env, horizon: int | None) -> None:
        super().__init__(gym.wrappers.TimeLimit(env, horizon) if horizon else env)
        self.frames: list[_Frame] = []
        self._ended = False

    def _take(self, reward_so_far: float) -> None:
        picture: Any = self.env.render()
        if np.ndim(picture) != 3:
            raise ValueError("A video needs an env whose render() returns an RGB array")
        pixels = np.ascontiguousarray(picture[..., :3], np.uint8)
        self.frames.append(_Frame(zlib.compress(pixels.data, 1), pixels.shape, reward_so_far))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**kwargs)
        if not self.frames:
            self._take(0.0)
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        if not self._ended:
            self._take(self.frames[-1].reward_so_far + float(reward))
        self._ended |= bool(terminated or truncated)
        return result


def _film(model: PolicyPredictor, env_id: str | None, seed: int) -> _Camera:
    """The first of the episodes that `evaluate` plays. With `sites`, that is in the first entry's env."""
    recipe = EnvRecipe(env_id=env_id) if env_id else getattr(model, "env_recipe", None)
    if recipe is None:
        raise ValueError("This model was not made from an env id or a config: name an env with --env")
    recipe = recipe.kinds()[0][1] if recipe.sites else recipe
    with contextlib.closing(recipe.factory(for_testing=True)()) as plain:
        if "rgb_array" not in plain.unwrapped.metadata.get("render_modes", []):
            raise ValueError(f'{recipe.env_id} cannot be filmed: its metadata["render_modes"] has no "rgb_array"')
    recipe = dataclasses.replace(recipe, env_kwargs=(recipe.env_kwargs or {}) | {"render_mode": "rgb_array"})
    env: Any = recipe.make_one(for_testing=True)
    horizon = getattr(model, "horizon", None)
    if isinstance(env, VecEnv):
        inner: Any = env.unwrapped
        camera = inner.envs[0] = _Camera(inner.envs[0], horizon)
    else:
        camera = env = _Camera(env(), horizon)
    with contextlib.closing(env):
        evaluate(model, env, 1, seed)
    return camera


def _pictures(films: Mapping[str, list[_Frame]]) -> Iterator[np.ndarray]:
    """An episode that has ended keeps its last frame."""
    from PIL import Image, ImageDraw, ImageFont

    height, width = (max(film[0].shape[axis] for film in films.values()) for axis in (0, 1))
    height, width = (_BLOCK * math.ceil(side / _BLOCK) for side in (height + _CAPTION, max(width + 4, 240)))
    canvas, font = Image.new("RGB", (width * len(films), height)), ImageFont.load_default(16)
    draw = ImageDraw.Draw(canvas)
    for step in range(max(map(len, films.values()))):
        for place, (name, film) in enumerate(films.items()):
            if step < len(film):
                (pixels, shape, reward), left = film[step], place * width
                draw.rectangle((left, 0, left + width - 1, _CAPTION), "black")
                canvas.paste(
                    Image.frombytes("RGB", (shape[1], shape[0]), zlib.decompress(pixels)), (left + 2, _CAPTION)
                )
                state = f"step {step}, reward {reward:.1f}" + ", ended" * (step == len(film) - 1)
                draw.text((left + 8, 4), f"{name}\n{state}", "white", font)
        yield np.asarray(canvas)


def record(models: Mapping[str, tuple[PolicyPredictor, str | None]], path: Path, seed: int) -> None:
    """Write the video. Each model is captioned with its name, the step and its reward so far.

    :param models: By name, each with the id of the env to play, or None for its own.
    """
    if (suffix := path.suffix.lower()) not in _SUFFIXES:
        raise ValueError(f"--video {path} must end in {' or '.join(_SUFFIXES)}")
    imageio = extras.require("imageio.v2", "A video", "video")
    if suffix == ".mp4":
        extras.require("imageio_ffmpeg", "An MP4 video", "video")
    require_writable(path.parent)
    try:
        cameras = {name: _film(model, env_id, seed) for name, (model, env_id) in models.items()}
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(str(error)) from None
    fps = next(iter(cameras.values())).metadata.get("render_fps") or 30
    options = {"fps": fps} if suffix == ".mp4" else {"duration": max(1000 / fps, 20), "loop": 0}
    with tempfile.TemporaryDirectory() as folder:
        with imageio.get_writer(whole := Path(folder, f"video{suffix}"), **options) as writer:
            for picture in _pictures({name: camera.frames for name, camera in cameras.items()}):
                writer.append_data(picture)
        write_atomically(path, whole.read_bytes())

"""Heating a building for a day: the example of a `CompiledEnv`, in raw units, whose sites differ."""

import math
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from sb3_frl.envs.compiled_env import CompiledEnv

STEPS_PER_HOUR = 4
SECONDS = 3600 / STEPS_PER_HOUR

#: Prices in EUR/MWh for each hour of the day.
TARIFFS = {
    "flat": [240.0] * 24,
    "night": [120.0] * 6 + [300.0] * 16 + [120.0] * 2,
    "peaks": [150.0] * 6 + [420.0] * 3 + [180.0] * 8 + [520.0] * 4 + [150.0] * 3,
}


class Heating(CompiledEnv):
    """A heat pump warms the air of a house, the air warms the walls, and both lose heat to the outside.

    An episode is a day from midnight, in quarters of an hour. The action sets the pump from off (-1) to full (1).
    The observation is the air's, the walls' and the outside temperature (K), the price now and in two hours (EUR/MWh),
    the hour, and the least comfortable temperature now and in two hours (K). The reward is minus the cost in EUR:
    electricity, plus `discomfort` for each hour and each squared kelvin outside the comfortable range.
    """

    observation_space = spaces.Box(
        np.array([200, 200, 200, -5000, -5000, 0, 200, 200], np.float32),
        np.array([400, 400, 400, 5000, 5000, 24, 400, 400], np.float32),
    )
    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 24 * STEPS_PER_HOUR
    state_variables: ClassVar = {"air": float, "walls": float, "outside": float, "weather": float, "quarter": int}

    #: Insulation: the heat lost to the outside (W/K). Air changes take 40% of it, and the walls the rest.
    heat_loss = 200.0
    #: Heat capacities (J/K), and the conductance between air and walls (W/K).
    air_capacity = 5e6
    wall_capacity = 2e7
    coupling = 2000.0
    #: The pump's greatest heat output (W).
    power = 12_000.0
    #: Climate: the mean outside temperature, half its daily range, and the deviation of the weather around both (K).
    climate = 277.0
    swing = 4.0
    weather_spread = 3.0
    prices = np.array(TARIFFS["peaks"])
    #: The least comfortable temperature for each hour, and the greatest (K).
    comfort = np.array([290.0] * 6 + [293.5] * 3 + [290.0] * 8 + [293.5] * 6 + [290.0])
    too_warm = 297.0
    discomfort = 0.5

    def on_reset(self) -> None:
        self.quarter = 0
        self.air = self.np_random.uniform(291.0, 294.0)
        self.walls = self.air - 1.0
        self.weather = self.np_random.normal(0.0, self.weather_spread)
        self.outside = self.outside_temperature()

    def outside_temperature(self) -> float:
        """Coldest at 3 in the morning."""
        return self.climate + self.weather - self.swing * math.cos(math.tau * (self.quarter / STEPS_PER_HOUR - 3) / 24)

    def on_step(self, action: Any) -> tuple[float, bool]:
        hour = self.quarter // STEPS_PER_HOUR % 24
        heat = self.power * (action[0] + 1) / 2
        to_walls = self.coupling * (self.air - self.walls)
        self.air += SECONDS * (heat - to_walls - 0.4 * self.heat_loss * (self.air - self.outside)) / self.air_capacity
        self.walls += SECONDS * (to_walls - 0.6 * self.heat_loss * (self.walls - self.outside)) / self.wall_capacity

        # The pump delivers water at 318 K, with 40% of Carnot's coefficient of performance.
        electricity = heat * max(318.0 - self.outside, 15.0) / (0.4 * 318.0)
        miss = max(self.comfort[hour] - self.air, self.air - self.too_warm, 0.0)
        cost = (electricity / 1e6 * self.prices[hour] + self.discomfort * miss * miss) / STEPS_PER_HOUR

        self.quarter += 1
        self.weather = 0.995 * self.weather + self.np_random.normal(0.0, 0.1 * self.weather_spread)
        self.outside = self.outside_temperature()
        return -cost, False

    def observe(self) -> tuple[float, ...]:
        time = self.quarter / STEPS_PER_HOUR % 24
        now, soon = int(time), int(time + 2) % 24
        prices, comfort = self.prices, self.comfort
        return self.air, self.walls, self.outside, prices[now], prices[soon], time, comfort[now], comfort[soon]


def heating_sites(count: int, seed: int = 0) -> list[Heating]:
    """Houses that differ in insulation, climate and tariff."""
    generator, tariffs = np.random.default_rng(seed), list(TARIFFS.values())
    return [
        Heating(heat_loss=generator.uniform(100, 300), climate=generator.uniform(270, 283), prices=tariffs[site % 3])
        for site in range(count)
    ]


class Thermostat:
    """The controller to beat: proportional to how far the air is below the comfortable temperature, blind to prices.

    It has SB3's ``predict``, so ``evaluate_policy`` takes it.

    :param margin: The pump is at half power when the air is this many kelvin above the comfortable temperature.
    :param band: The kelvin between full power and none.
    """

    def __init__(self, margin: float = 0.25, band: float = 3.0) -> None:
        self.margin, self.band = margin, band

    def predict(self, observation: np.ndarray, state: None = None, *_: Any, **__: Any) -> tuple[np.ndarray, None]:
        shortfall = observation[..., 6:7] + self.margin - observation[..., 0:1]
        return np.clip(2 * shortfall / self.band, -1, 1), state

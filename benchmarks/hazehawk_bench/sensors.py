"""Power and temperature during a timed round, where NVML or Jetson's sysfs give them."""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

Reading = tuple[float | None, float | None]  # watts, degrees Celsius
_PERIOD_S = 0.2
_TOTAL_RAIL = "VDD_IN"  # Orin Nano and NX; on AGX the rails below add up instead
_AGX_RAILS = ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")


class Sensors:
    """Samples on a thread while it is entered."""

    def __init__(self) -> None:
        self._readings: list[Reading] = []
        self._stop = threading.Event()

    def __enter__(self) -> None:
        self._stop = stop = threading.Event()
        if read := _reader():
            threading.Thread(target=self._sample, args=(read, stop), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def figures(self) -> dict[str, float | None]:
        watts = [power for power, _ in self._readings if power is not None]
        degrees = [heat for _, heat in self._readings if heat is not None]
        return {
            "power_w": round(statistics.mean(watts), 1) if watts else None,
            "temperature_c": max(degrees, default=None),
        }

    def _sample(self, read: Callable[[], Reading], stop: threading.Event) -> None:
        while not stop.wait(_PERIOD_S):
            self._readings.append(read())


def read_jetson(sys_root: Path = Path("/sys")) -> Reading:
    """The module's input power from its INA3221 monitor, and its hottest thermal zone."""
    rails = {}
    for label in sys_root.glob("bus/i2c/drivers/ina3221/*/hwmon/*/in[1-3]_label"):
        millivolts = _number(label.with_name(f"in{label.name[2]}_input"))
        milliamps = _number(label.with_name(f"curr{label.name[2]}_input"))
        if millivolts is not None and milliamps is not None:
            rails[label.read_text().strip()] = millivolts * milliamps / 1e6
    watts = rails.get(_TOTAL_RAIL) or sum(rails.get(name, 0) for name in _AGX_RAILS) or None
    zones = map(_number, sys_root.glob("class/thermal/thermal_zone*/temp"))
    return watts, max((zone / 1000 for zone in zones if zone is not None), default=None)


@cache
def _reader() -> Callable[[], Reading] | None:
    if read_jetson()[0] is not None:
        return read_jetson
    try:
        from cuda.bindings import nvml

        nvml.init_v2()
        gpu = nvml.device_get_handle_by_index_v2(0)

        def read() -> Reading:
            heat = nvml.device_get_temperature_v(gpu, nvml.TemperatureSensors.TEMPERATURE_GPU)
            return nvml.device_get_power_usage(gpu) / 1000, heat

        read()
    except Exception:  # no bindings, no driver, or a GPU without these sensors
        return None
    return read


def _number(path: Path) -> int | None:
    try:
        return int(path.read_bytes())
    except (OSError, TypeError, ValueError):  # a zone that is powered down cannot be read
        return None

"""One life of a server, from a start to the next restart: its readings in, a frame's values out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hbmtop.collectors.vllm import ServerReading
from hbmtop.collectors.vllm_metrics import EngineReading
from hbmtop.monitor.expectation import Expectation, expect
from hbmtop.monitor.figures import ratio
from hbmtop.monitor.headroom import kv_values, seconds_until_full
from hbmtop.monitor.rates import Rates
from hbmtop.monitor.speed import EngineMeter, Window, Work, total
from hbmtop.predictor.setup import Setup

if TYPE_CHECKING:
    from hbmtop.monitor.baseline import Fit


def life_of(reading: ServerReading) -> tuple[int, tuple[str, ...]]:
    """Readings can be compared only while this stays the same."""
    return reading.restarts, tuple(engine.engine for engine in reading.engines)


class Activity:
    def __init__(self, reading: ServerReading) -> None:
        self.life = life_of(reading)
        self.at_s = reading.at_s
        self.values: dict[str, Any] = {}
        self.expectation = Expectation()
        self.engines: tuple[tuple[EngineReading, Window], ...] = ()  # only where there are several
        self._rates = Rates()
        self._meters = [EngineMeter() for _ in reading.engines]
        self._had_setup = False

    def add(self, reading: ServerReading, setup: Setup | None, fit: Fit | None, max_model_len: int | None) -> Work:
        """Take a reading, and return the work that it adds."""
        engines, self.at_s = reading.engines, reading.at_s
        if setup and not self._had_setup:  # what was timed without a setup has no predicted time
            self._meters = [EngineMeter() for _ in engines]
        self._had_setup, meters = setup is not None, self._meters
        works = [meter.add(reading.at_s, engine, setup) for meter, engine in zip(meters, engines, strict=True)]
        self._rates.add(reading.at_s, engines)
        values = self._rates.values() | kv_values(engines, meters)
        longest = setup.max_model_len if setup else max_model_len
        until_full = [seconds_until_full(self._rates.of_engine(at), one, longest) for at, one in enumerate(meters)]
        values["kv_full_in_s"] = min((left_s for left_s in until_full if left_s is not None), default=None)
        self.expectation = expect(setup, meters, values["tokens_per_s"], self._rates.tokens_an_output(), fit)
        self.values = values | self.expectation.values | {"engines": len(engines)}
        if len(engines) > 1:
            self.engines = tuple((engine, meter.window()) for engine, meter in zip(engines, meters, strict=True))
        return total(work for work in works if work)

    @property
    def quiet_s(self) -> tuple[float, ...]:
        return tuple(meter.quiet_s for meter in self._meters)

    @property
    def output_len(self) -> float | None:
        lengths = [meter.output_len for meter in self._meters if meter.output_len]
        return ratio(sum(lengths), len(lengths))

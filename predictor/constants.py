"""Every fitted number, by name. data/constants.csv gives each one's bounds and meaning; benchmarks/fit.py refits it."""

import csv
from collections.abc import Mapping
from pathlib import Path

Constants = Mapping[str, float]

TABLE_PATH = Path(__file__).parent / "data" / "constants.csv"

# Families that take another's constants. One that is not known takes Hopper's, and is marked as extrapolated.
_ALIKE = {"ada": "ampere", "blackwell": "hopper"}


def read_table() -> list[dict[str, str]]:
    with TABLE_PATH.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def of_family(constants: Constants, family: str | None, quantity: str) -> float:
    names = (f"{one}_{quantity}" for one in (family, _ALIKE.get(family or ""), "hopper"))
    return constants[next(name for name in names if name in constants)]


FITTED: Constants = {row["name"]: float(row["value"]) for row in read_table()}

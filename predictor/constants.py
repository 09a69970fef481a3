"""Every fitted number, by name. data/constants.csv gives each one's bounds and meaning; benchmarks/fit.py refits it."""

import csv
from collections.abc import Mapping
from pathlib import Path

Constants = Mapping[str, float]

TABLE_PATH = Path(__file__).parent / "data" / "constants.csv"

# A family without a constant of its own takes that of its like, or else Hopper's.
_ALIKE = {"ada": "ampere"}


def read_table() -> list[dict[str, str]]:
    with TABLE_PATH.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def of_family(constants: Constants, family: str | None, quantity: str) -> float:
    own = f"{family}_{quantity}"
    return constants[own if own in constants else f"{_ALIKE.get(family or '', 'hopper')}_{quantity}"]


FITTED: Constants = {row["name"]: float(row["value"]) for row in read_table()}

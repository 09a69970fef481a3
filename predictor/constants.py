"""Every fitted number, by name. data/constants.csv gives each one's bounds and meaning; benchmarks/fit.py refits it."""

import csv
from collections.abc import Mapping
from pathlib import Path

Constants = Mapping[str, float]

TABLE_PATH = Path(__file__).parent / "data" / "constants.csv"

# Families that share constants. Any other takes Hopper's, and is marked as extrapolated.
_FITTED_FAMILY = {"ampere": "ampere", "ada": "ampere", "instinct": "instinct", "gaudi": "gaudi"}


def read_table() -> list[dict[str, str]]:
    with TABLE_PATH.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fitted_family(family: str | None) -> str:
    return _FITTED_FAMILY.get(family or "", "hopper")


FITTED: Constants = {row["name"]: float(row["value"]) for row in read_table()}

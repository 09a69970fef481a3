import pytest

from benchmarks.measurements import FOLDER


def measured(name):
    if not (FOLDER / name).is_file():
        pytest.skip("the public measurements are not beside the checkout")
    return FOLDER / name

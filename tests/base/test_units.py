import pytest

from hbmtop.base.units import GIB, compact, count, duration, gib, number, percent, rate


@pytest.mark.parametrize("spell", [number, rate, percent, gib, compact, duration])
@pytest.mark.parametrize("missing", [None, float("nan"), float("inf")])
def test_a_missing_number_is_a_dash(spell, missing):
    assert spell(missing) == "-"


@pytest.mark.parametrize(
    ("spell", "cases"),
    [
        (number, {0: "0", 1234567.8: "1,234,568", -0.2: "0", -3: "-3"}),
        (rate, {0: "0", 0.26: "0.3", 99.94: "99.9", 99.96: "100", 2880.4: "2,880"}),
        (percent, {0.496: "50%", -0.001: "0%", 1: "100%"}),
        (gib, {0: "0.0", 1.5 * GIB: "1.5"}),
        (compact, {999: "999", 999.6: "1.0k", 9_960: "10k", 999_600: "1.0M", -1_234_567: "-1.2M", 3e12: "3.0T"}),
        (duration, {-0.1: "0 s", 119: "119 s", 120: "2 min", 7199: "120 min", 86_400: "24.0 h"}),
    ],
)
def test_numbers_are_rounded_as_people_read_them(spell, cases):
    assert {value: spell(value) for value in cases} == cases


def test_a_noun_agrees_with_the_number_shown():
    assert [count(amount, "token") for amount in (0, 1.2, 1.6, 2000)] == [
        "0 tokens",
        "1 token",
        "2 tokens",
        "2,000 tokens",
    ]

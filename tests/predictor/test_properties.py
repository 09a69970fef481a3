import math
from dataclasses import asdict, replace

from hypothesis import given, settings
from hypothesis import strategies as st

from hbmtop.base import limits
from hbmtop.predictor import Load, Setup, find_model, predict
from hbmtop.predictor.accelerators import ACCELERATORS
from hbmtop.predictor.models import model_names
from hbmtop.predictor.precisions import PRECISIONS
from hbmtop.predictor.setup import MODES, tp_divides
from hbmtop.predictor.step import step_model

SLACK = 1 + 1e-9
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)


def spread(least, most):
    """Evenly over the orders of magnitude."""
    return st.floats(math.log(least), math.log(most)).map(lambda power: min(most, max(least, math.exp(power))))


def sometimes(values, usual=None):
    return st.one_of(st.just(usual), st.just(usual), values)


@st.composite
def setups(draw):
    model = find_model(draw(st.sampled_from(model_names())))
    return Setup(
        model,
        draw(st.sampled_from(list(ACCELERATORS.values()))),
        draw(st.sampled_from(list(PRECISIONS))),
        kv_dtype=draw(sometimes(st.sampled_from(list(PRECISIONS)))),
        tp=draw(st.sampled_from([tp for tp in (8, 4, 2, 1, 16) if tp_divides(model, tp)])),
        pp=draw(sometimes(st.integers(2, 8), 1)),
        engine=draw(st.sampled_from(["vllm", "trtllm", "other"])),
        engine_version=draw(st.sampled_from([None, "0.5.4", "0.11.0"])),
        mem_clock_mhz=draw(sometimes(spread(1, 1e5))),
        sm_clock_mhz=draw(sometimes(spread(1, 1e5))),
        cpu_offload_gb=draw(sometimes(spread(0.1, 1e4), 0)),
        max_num_seqs=draw(sometimes(st.integers(1, 4096))),
        max_num_batched_tokens=draw(sometimes(st.integers(1, 65536))),
        eager=draw(st.booleans()),
        draft_len=draw(sometimes(st.integers(1, 8), 0)),
        acceptance=draw(sometimes(st.floats(0, 1))),
        kv_capacity_tokens=draw(sometimes(st.integers(0, 10**7))),
    )


LOADS = st.builds(Load, spread(0.001, limits.BATCH), spread(1, 1e5), spread(1, 1e5), st.sampled_from(MODES))
GROWTH = spread(1.01, 10)


def speeds(setup, load):
    prediction = predict(setup, load)
    return prediction.expected_tokens_per_s or 0, prediction.roof_tokens_per_s or 0


@seeded
@given(setups(), LOADS)
def test_every_figure_is_finite_and_expected_is_in_its_range_under_the_roof(setup, load):
    one = predict(setup, load)
    assert all(0 <= value < math.inf for value in asdict(one).values() if isinstance(value, int | float))
    if one.expected_tokens_per_s:
        assert one.expected_low_tokens_per_s < one.expected_tokens_per_s <= one.expected_high_tokens_per_s
        assert one.expected_high_tokens_per_s <= one.roof_tokens_per_s


@seeded
@given(setups(), LOADS, GROWTH)
def test_more_bandwidth_is_never_slower(setup, load, growth):
    device = setup.accelerator
    faster = replace(
        setup, accelerator=replace(device, bandwidth_gb_s=device.bandwidth_gb_s and device.bandwidth_gb_s * growth)
    )
    assert all(less <= more * SLACK for less, more in zip(speeds(setup, load), speeds(faster, load), strict=True))


@seeded
@given(setups(), LOADS, GROWTH)
def test_more_context_is_never_faster(setup, load, growth):
    longer = replace(load, input_len=load.input_len * growth)
    assert all(less <= more * SLACK for less, more in zip(speeds(setup, longer), speeds(setup, load), strict=True))


AMOUNTS = st.just(0) | spread(1e-3, 1e6)


@seeded
@given(setups(), AMOUNTS, AMOUNTS, AMOUNTS, AMOUNTS, st.floats(0, 8))
def test_a_step_is_the_sum_of_its_terms_and_never_beats_its_roof(setup, decodes, context, prefill, behind, drafts):
    step = step_model(setup).step(decodes, context, prefill, behind, drafts)
    assert min(step[:7]) >= 0
    assert math.isclose(sum(step[:7]), step.total_s)
    assert 0 <= step.roof_s <= step.total_s < math.inf

import pytest

from hbmtop.base.errors import HbmtopError
from hbmtop.collectors.nvml import GpuReading
from hbmtop.workloads.gpus import free_gpus


def gpu(index, name="H100", **values):
    return GpuReading(
        index, {"name": name, "uuid": f"GPU-{index}abc", "processes": (), "memory_used_bytes": 0} | values
    )


BOX = [
    gpu(0, processes=({"pid": 77, "name": "python"},)),
    gpu(1, memory_used_bytes=70 << 30),  # a container's process, which NVML does not list
    gpu(2, mig=True),
    GpuReading(3, lost="it fell off the bus"),
    gpu(4, "A100"),
    gpu(5),
    gpu(6),
]


def test_only_idle_gpus_of_one_model_are_taken():
    free = free_gpus(BOX, None)
    assert (free.indices, free.name, len(free.passed_over)) == ((5, 6), "H100", 4)


def test_the_gpus_that_a_batch_system_gave_are_the_only_ones_taken():
    assert free_gpus(BOX, None, "0,6").indices == free_gpus(BOX, None, "GPU-6a").indices == (6,)


@pytest.mark.parametrize(
    ("wanted", "visible", "said"),
    [
        ([0], None, r"GPU 0 is in use by python \(pid 77\)"),
        ([1], None, "70.0 GiB"),
        ([4, 5], None, "mixes A100 and H100"),
        (None, "0,1", "No GPU is free.\nGPU 0 is in use by python"),
        (None, "", "names none"),
    ],
)
def test_a_refusal_names_its_cause(wanted, visible, said):
    with pytest.raises(HbmtopError, match=said):
        free_gpus(BOX, wanted, visible)

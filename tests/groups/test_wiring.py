"""What "auto" chooses, and what `doctor` and a failed NCCL start say, on described machines."""

import pytest

from dcp_cupy._arrays import BFLOAT16
from dcp_cupy._cli import doctor
from dcp_cupy._exchange.merge import Job, scratch_bytes
from dcp_cupy._exchange.strategy import available, choose, resolve
from dcp_cupy._groups.machine import Link, this_machine
from tests.support.machines import Node, Process, launched, start

NVSWITCH, PCIE, BRIDGED, NO_P2P = Node(), Node(nvlink=1), Node(nvlink=2), Node(nvlink=1, has_p2p=False)
pytestmark = pytest.mark.filterwarnings("ignore:.*MIG instances")


def one_each(processes, **changes):
    return [each._replace(visible=(i,), **changes) for i, each in enumerate(processes)]


def same_on_all_ranks(processes, then, **options):
    first, *others = start(processes, lambda ctx, _: then(ctx), **options)
    assert others == [first] * len(others)
    return first


# The processes, why "auto" keeps off peer memory, and the likely causes of a failed NCCL start.
MACHINES = {
    "NVSwitch": (lambda: launched(NVSWITCH, range(8)), None, ["P2P"]),
    "one shared GPU": (lambda: launched(Node(cards=1), range(4)), None, ["NCCL_HOSTID"]),
    "a pair with an NVLink bridge": (lambda: launched(BRIDGED, [4, 5]), None, ["P2P"]),
    "two such pairs": (lambda: launched(BRIDGED, range(4)), "4 GPUs are joined by PCIe", ["P2P"]),
    "2 on PCIe": (lambda: launched(PCIE, [1, 2]), None, ["P2P"]),
    "2 on PCIe, on two sockets": (lambda: launched(PCIE, [3, 4]), "across host bridges", ["P2P"]),
    "8 on PCIe": (lambda: launched(PCIE, range(8)), "ranks 0 and 4 are joined by PCIe across", ["P2P"]),
    "2 without P2P": (lambda: launched(NO_P2P, range(2)), "PCIe without P2P", ["P2P"]),
    "8 without P2P": (lambda: launched(NO_P2P, range(8)), "PCIe without P2P", ["P2P"]),
    "P2P disabled on one rank": (
        lambda: launched(NVSWITCH, range(7)) + launched(NVSWITCH, [7], NCCL_P2P_DISABLE="1"),
        "NCCL_P2P_DISABLE=1 is set",
        [],
    ),
    "P2P not disabled": (lambda: launched(NVSWITCH, range(2), NCCL_P2P_DISABLE="0"), None, ["P2P"]),
    "a P2P level of none": (lambda: launched(NVSWITCH, range(2), NCCL_P2P_LEVEL="LOC"), "LEVEL=LOC", []),
    "P2P only over NVLink": (lambda: launched(NVSWITCH, range(2), NCCL_P2P_LEVEL="NVL"), None, ["P2P"]),
    "the same on PCIe": (lambda: launched(PCIE, range(2), NCCL_P2P_LEVEL="NVL"), "LEVEL=NVL", []),
    "two nodes": (
        lambda: launched(NVSWITCH, range(4)) + launched(Node("other"), range(4)),
        "ranks 0 and 4 are joined by the network",
        ["P2P", "NCCL_SOCKET_IFNAME"],
    ),
    "Slurm with one visible GPU": (
        lambda: one_each(launched(NVSWITCH, range(8), "SLURM_LOCALID")),
        None,
        ["only its own GPU", "P2P"],
    ),
    "the same in cgroups": (
        lambda: one_each(launched(NVSWITCH, range(8), "SLURM_LOCALID"), has_cgroup=True),
        "a link that NVML does not show",
        ["only its own GPU", "P2P"],
    ),
    "no NVML on one rank": (
        lambda: [Process(NVSWITCH, {}), Process(NVSWITCH, {}, has_nvml=False)],
        "a link that NVML does not show",
        ["P2P"],
    ),
    "containers": (
        lambda: [Process(NVSWITCH, {}, container=f"pod{i}") for i in range(8)],
        "their host names differ",
        ["NCCL_SOCKET_IFNAME"],
    ),
    "containers on the host's network": (lambda: [Process(NVSWITCH, {}) for _ in range(8)], None, ["P2P"]),
    "MIG": (lambda: one_each(launched(Node(instances=2), range(4))), "MIG instances", ["MIG", "NCCL_HOSTID"]),
}


@pytest.mark.parametrize("name", MACHINES)
def test_auto(name):
    processes, objection, _ = MACHINES[name]
    (chosen, why), set_ups = same_on_all_ranks(
        processes(), lambda ctx: (choose(ctx, "auto", 1 << 20), ctx.transport.set_ups)
    )
    assert (chosen, set_ups) == (("a2a", 0) if objection else ("direct", 1))
    assert (objection or "self-test") in why


@pytest.mark.parametrize("name", MACHINES)
def test_a_failed_nccl_start_names_the_causes_that_fit(name):
    processes, _, expected = MACHINES[name]
    said = same_on_all_ranks(processes(), lambda ctx: ctx.transport.wiring.why_nccl_may_fail())
    causes = "only its own GPU", "P2P", "MIG", "NCCL_HOSTID", "NCCL_SOCKET_IFNAME"
    assert [cause for cause in causes if cause in said] == expected and "NCCL_DEBUG" in said


@pytest.mark.parametrize("has_nvml", [True, False])
def test_only_links_that_are_not_known_get_a_warning(has_nvml, caplog):
    processes = [each._replace(has_nvml=has_nvml) for each in launched(PCIE, range(4))]
    assert same_on_all_ranks(processes, lambda ctx: [resolve(ctx, "auto", n) for n in (0, 9)]) == ["a2a"] * 2
    assert ["Install nvidia-ml-py" in each for each in caplog.messages] == [True] * (not has_nvml)


def test_direct_can_still_be_asked_for_but_is_not_offered_where_p2p_is_off():
    def offers(ctx):
        return "direct" in available(ctx), ctx.transport.set_ups, choose(ctx, "direct", 0)[0]

    assert same_on_all_ranks(launched(PCIE, range(4)), offers) == (True, 1, "direct")
    assert same_on_all_ranks(launched(PCIE, range(4), NCCL_P2P_DISABLE="1"), offers) == (False, 0, "direct")


@pytest.mark.parametrize(
    ("ranks", "level", "mib", "scatter", "expected"),
    [
        (2, 0, 16, True, "direct"),
        (8, 0, 17, True, "a2a"),
        (2, 1, 2, True, "direct"),  # a fork has 33 channels
        (2, 1, 3, True, "a2a"),
        (8, 1, 8, True, "direct"),
        (8, 1, 9, True, "a2a"),
        (2, 1, 1, False, "direct"),
        (2, 1, 2, False, "all_reduce"),
    ],
)
def test_auto_counts_rounds_and_the_scratch_follows(ranks, level, mib, scatter, expected):
    job = Job(ranks, 16 * mib, 64, 512, BFLOAT16, scatter, splits=True)

    def decide(ctx):
        return choose(ctx, "auto", job.nbytes, scatter), *(
            scratch_bytes(ctx, x, job) for x in ("auto", expected)
        )

    (chosen, why), own, needed = same_on_all_ranks(launched(NVSWITCH, range(ranks)), decide, level=level)
    assert (chosen, own) == (expected, needed)
    assert ("rounds on its 33 channels" in why) == (level == 1 and expected != "direct")


def test_doctor_shows_the_links_and_the_choice():
    processes = launched(BRIDGED, range(4))
    lines = same_on_all_ranks(
        processes, lambda ctx: doctor.group_lines(ctx.transport, processes[ctx.rank].machine())
    )
    assert [line.split()[:6] for line in lines[:4]] == [
        ["rank", str(rank), "node,", "GPU", f"0000:0{rank}:00.0,", "8"] for rank in range(4)
    ]
    assert [" ".join(line.split()) for line in lines[4:]] == [
        "links 0-1 2-3: NVLink",
        "all other pairs: PCIe with P2P",
        '"auto" a2a, since 4 GPUs are joined by PCIe, where peer memory suits only 2',
    ]


def test_doctor_alone_describes_the_visible_gpus():
    found = doctor._peer_access(Process(NVSWITCH, {}).machine())
    assert "all pairs: NVLink" in found and "direct, if its self-test passes" in found
    with pytest.raises(RuntimeError, match="NVML"):
        doctor._peer_access(Process(NVSWITCH, {}, has_nvml=False).machine())


@pytest.mark.gpu
def test_the_real_driver_and_nvml_answer_as_the_described_ones_do():
    import cupy

    cupy.cuda.runtime.setDevice(0)
    machine = this_machine()
    gpu, nvml = machine.gpus()[machine.current()], machine.nvml
    assert gpu.bus == cupy.cuda.Device().pci_bus_id and machine.link(gpu, gpu) == Link.SAME_GPU
    if not gpu.is_mig:
        handle = nvml.nvmlDeviceGetHandleByPciBusId(gpu.bus)
        assert nvml.nvmlDeviceGetUUID(handle).replace("-", "") == f"GPU{gpu.uuid}"
        assert machine.link(gpu, gpu._replace(uuid="a twin")) in set(Link)
        assert machine.link(gpu, gpu._replace(uuid="hidden", bus="FFFF:FF:1F.0")) == Link.UNKNOWN

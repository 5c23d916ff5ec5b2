"""Which GPU each process gets, on described machines."""

import itertools
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcp_cupy._groups.launchers import foreign_launcher, local_rank
from dcp_cupy._groups.placement import Sight, assign_gpus
from tests.support.machines import Node, Process, launched, start

NODE, EIGHT = Node(), list(range(8))
FOR_EVERY_GROUP = {"NCCL_RUNTIME_CONNECT": "0"}


def placed(processes):
    return start(processes, lambda _, gpu: gpu)


def nccl_settings(process):
    return {name: value for name, value in process.environ.items() if name.startswith("NCCL")}


def assert_placed_apart(processes, expected):
    with warnings.catch_warnings(action="error"):
        assert placed(processes) == expected
    assert all(nccl_settings(each) == FOR_EVERY_GROUP for each in processes)


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"])
@pytest.mark.parametrize("members", [EIGHT, EIGHT[:4], EIGHT[4:], EIGHT[1::2]])
def test_groups_that_do_not_see_each_other_follow_the_launcher(variable, members):
    assert_placed_apart(launched(NODE, members, variable), members)


def test_a_container_for_each_rank():
    assert_placed_apart([Process(NODE, {}, container=f"pod{i}") for i in EIGHT], EIGHT)


def test_ranks_that_take_turns_between_the_sockets_and_see_only_their_own():
    sockets = itertools.cycle([(0, 1, 2, 3), (4, 5, 6, 7)])
    processes = [each._replace(visible=next(sockets)) for each in launched(NODE, EIGHT)]
    assert_placed_apart(processes, [0, 5, 2, 7, 1, 6, 3, 4])


def test_slurm_with_one_visible_gpu():
    processes = launched(NODE, EIGHT, "SLURM_LOCALID")
    assert_placed_apart([each._replace(visible=(7 - i,)) for i, each in enumerate(processes)], EIGHT[::-1])


def test_two_nodes():
    assert_placed_apart(launched(NODE, range(4)) + launched(Node("other"), range(4)), EIGHT[:4] * 2)


def test_a_gpu_that_the_host_chose_is_kept_and_the_others_make_way():
    *free, last = launched(NODE, range(3))
    assert_placed_apart([*free, last._replace(current=0)], [1, 2, 0])


def test_a_shared_gpu_that_the_host_chose_is_kept_and_explained():
    with pytest.warns(UserWarning, match="share one GPU.*so it was kept"):
        assert placed([each._replace(current=2) for each in launched(NODE, range(2))]) == [2, 2]


def test_ranks_share_only_when_no_gpu_is_free_and_then_use_sockets():
    processes = launched(Node(cards=2), range(5))
    with pytest.warns(UserWarning, match="timings mean nothing$"):
        assert placed(processes) == [0, 1, 0, 1, 0]
    assert {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}.items() < processes[3].environ.items()


def test_mig_instances_of_one_card_are_told_apart():
    processes = [x._replace(visible=(i,)) for i, x in enumerate(launched(Node(instances=2), range(4)))]
    with pytest.warns(UserWarning, match="MIG instances of one GPU, so NCCL goes over sockets"):
        assert len(set(start(processes, lambda ctx, _: ctx.transport.wiring.places[ctx.rank].uuid))) == 4
    assert "NCCL_HOSTID" in processes[0].environ


def test_nothing_that_the_user_set_is_changed():
    names = *FOR_EVERY_GROUP, "NCCL_HOSTID", "NCCL_NET", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME"
    processes = launched(Node(cards=1), range(2), **dict.fromkeys(names, "the user's"))
    assert placed(processes) == [0, 0] and nccl_settings(processes[0]) == dict.fromkeys(names, "the user's")


def test_nor_is_what_they_set_in_a_file(tmp_path):
    files = tmp_path / "missing", tmp_path / "nccl.conf"
    files[1].write_bytes(b"# NCCL_P2P_DISABLE=0\r\nNCCL_RUNTIME_CONNECT=1\r\nNCCL_P2P_DISABLE=1\r\n")
    processes = [each._replace(nccl_files=files) for each in launched(NODE, range(2))]
    assert start(processes, lambda ctx, _: ctx.transport.wiring.p2p_switch) == ["NCCL_P2P_DISABLE=1"] * 2
    assert not nccl_settings(processes[0])


def test_a_child_process_does_not_keep_the_host_id_of_its_parent(monkeypatch):
    placed(processes := launched(Node(cards=1), range(2)))
    inherited = processes[0].environ["NCCL_HOSTID"]
    monkeypatch.setattr("os.getpid", lambda: -1)
    placed(processes)
    assert processes[0].environ["NCCL_HOSTID"] != inherited


@st.composite
def sights(draw):
    gpus = draw(st.lists(st.sampled_from("abcde"), min_size=1, unique=True))
    return Sight(gpus, draw(st.integers(0, 9)), draw(st.none() | st.integers(0, len(gpus) - 1)))


@given(st.lists(sights(), min_size=1, max_size=5))
def test_no_other_choice_would_use_more_gpus(everyone):
    chosen = assign_gpus(everyone)
    assert all(sight.current in (None, index) for sight, index in zip(everyone, chosen, strict=True))
    used = {sight.gpus[index] for sight, index in zip(everyone, chosen, strict=True)}
    allowed = [x.gpus if x.current is None else [x.gpus[x.current]] for x in everyone]
    assert len(used) == max(len(set(choice)) for choice in itertools.product(*allowed))


def test_mpiexec_within_slurm_gives_the_local_rank():
    assert local_rank({"SLURM_LOCALID": "0", "MPI_LOCALRANKID": "5"}) == 5 and local_rank({}) == 0


@pytest.mark.parametrize(
    ("variables", "world_size", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "8"}, 1, "Slurm started 8 tasks without a PMI"),
        ({"SLURM_STEP_NUM_TASKS": "8", "PMI_SIZE": "8"}, 1, "the launcher started 8 ranks"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, 8, None),
        ({"SLURM_STEP_NUM_TASKS": "1"}, 1, None),
        ({"SLURM_NTASKS": "8"}, 1, None),  # a batch script that runs one process
        ({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "1"}, 1, None),
    ],
)
def test_a_launcher_that_mpi_does_not_see(monkeypatch, variables, world_size, message):
    monkeypatch.setattr("os.environ", variables)
    problem = foreign_launcher(world_size)
    assert problem.startswith(message) if message else problem is None

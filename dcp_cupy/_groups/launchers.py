"""What a launcher tells the processes that it starts, through their environment."""

import os
from collections.abc import Mapping

# MPI's own come first: under mpiexec within a Slurm job, Slurm's variables describe MPI's daemons.
_MPI_SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


def local_rank(environ: Mapping[str, str]) -> int:
    """This process's place among all that the launcher started on its node, or 0 if it does not say."""
    return next((int(environ[name]) for name in _LOCAL_RANKS if environ.get(name, "").isdecimal()), 0)


def foreign_launcher(world_size: int, *, wants_peers: bool = True) -> str | None:
    """Under a launcher that MPI does not understand, every process believes that it is alone.

    Says if that has happened. Slurm also starts independent tasks, which are fine unless `wants_peers`.
    """
    if world_size > 1:
        return None
    if sizes := [os.environ[name] for name in _MPI_SIZES if name in os.environ]:
        started = next((size for size in sizes if size != "1"), None)
        return started and (
            f"the launcher started {started} ranks, but MPI sees 1: "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    if wants_peers and (tasks := os.environ.get("SLURM_STEP_NUM_TASKS", "1")) != "1":
        return (
            f"Slurm started {tasks} tasks without a PMI that this MPI knows, so MPI sees 1: "
            "give srun --mpi=pmix or --mpi=pmi2, as `srun --mpi=list` allows, or use mpiexec"
        )
    return None

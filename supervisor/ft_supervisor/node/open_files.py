"""Whether a launcher may open enough files for its job. Any node may come to host the stores that all connect to."""

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.errors import BadInput

STORE_CONNECTIONS_PER_RANK = 3  # under `Run` or an adapter
_PER_NODE = 5  # connections to the job's store, or to read a status
_PER_OWN_RANK = 16  # sockets, pipes and snapshot buffers
_OWN = 60


def check(spec: JobSpec, limit: int) -> str | None:
    """Raise BadInput if the job cannot start under this limit. Return a warning if it cannot grow to its maximum."""

    def shortage(nodes: int) -> str | None:
        needed = _OWN + _PER_OWN_RANK * spec.ranks + nodes * (_PER_NODE + STORE_CONNECTIONS_PER_RANK * spec.ranks)
        if needed <= limit:
            return None
        return (
            f"with {nodes * spec.ranks} ranks the launcher needs about {needed} open files, and its hard limit is "
            f"{limit}. Raise `ulimit -Hn`, or LimitNOFILE in the unit of the job, slurmd or the container runtime."
        )

    if refusal := shortage(spec.rendezvous.min_nodes if spec.rendezvous else 1):
        raise BadInput(refusal)
    return shortage(spec.rendezvous.max_nodes) if spec.rendezvous else None

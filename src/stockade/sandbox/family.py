"""`AsyncSandbox` under names that choose where it runs."""

from stockade.sandbox.contract import EnvironmentType
from stockade.sandbox.facades import AsyncSandbox


class LocalSandbox(AsyncSandbox):
    """On this machine. `backend` may name any of the local ones."""

    _environment = EnvironmentType.LOCAL


class KubernetesSandbox(AsyncSandbox):
    """In a pod. `backend` may be a configured `KubernetesBackend`."""

    _environment = EnvironmentType.KUBERNETES


class SuperSandbox(AsyncSandbox):
    """In a Slurm job. `backend` may be "pbs", or a configured `SlurmBackend` or `PbsBackend`."""

    _environment = EnvironmentType.SUPERCOMPUTER

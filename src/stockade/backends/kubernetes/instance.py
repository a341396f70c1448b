"""One sandbox in a pod.

The channel runs: our socket pair, the pump, the API server, the kubelet, the runtime's `exec`, and then process 1.
"""

import contextlib
import math

from stockade.backends.base import Instance, Spec
from stockade.backends.kubernetes import cluster, manifest
from stockade.backends.kubernetes.api import plain
from stockade.backends.kubernetes.cluster import Cluster
from stockade.backends.kubernetes.inside import PodOrder, PodReport
from stockade.backends.kubernetes.options import Options
from stockade.backends.kubernetes.pod import Pod, container_of
from stockade.backends.shared import handshake, layout
from stockade.errors import BackendUnavailable
from stockade.jail.orders import Standalone

_SMALLEST_CPUS = 0.01
_HOLDS_NO_DATA = "/dev/mqueue"  # RLIMIT_MSGQUEUE is 0


class _CannotMount(Exception):
    """The pod was given no volume, and turns out to need one."""


async def start(backend: Options, spec: Spec) -> Instance:
    check_possible(spec)
    shared = await cluster.connect(backend)
    # A volume takes an init container, and so twice the time. Under the runtime's own profile it is always needed.
    kind = backend.seccomp_profile, backend.runtime_class, *backend.node_selector.items(), spec.image
    if backend.seccomp_profile and kind not in shared.cannot_mount:
        with contextlib.suppress(_CannotMount):
            return await PodInstance(shared, backend, spec, has_volume=False).build()
        shared.cannot_mount.add(kind)
    return await PodInstance(shared, backend, spec, has_volume=True).build()


def check_possible(spec: Spec) -> None:
    if spec.mounts:
        raise BackendUnavailable(
            "Kubernetes cannot give `mounts`, since the pod is on another machine. Use files.upload() and "
            "files.download() instead."
        )
    if spec.packages is not None:
        raise BackendUnavailable(
            "Kubernetes cannot give `packages`, since nodes get their images from a registry. Install them in an "
            "image and name it as `image`, or set `packages` to None."
        )
    if spec.cpus < _SMALLEST_CPUS:
        raise BackendUnavailable(f"Kubernetes cannot enforce `cpus` below {_SMALLEST_CPUS}. Raise it.")


class PodInstance(Pod, Instance):
    def __init__(self, shared: Cluster, backend: Options, spec: Spec, has_volume: bool) -> None:
        self.backend = backend.name
        self._spec = spec
        self._has_volume = has_volume
        wanted = manifest.for_pod(backend, spec, shared.owner, handshake.COMMAND)
        if has_volume:
            manifest.add_volume(wanted, spec)
        super().__init__(shared, backend, wanted)

    @property
    def container_id(self) -> str:
        return str(container_of(self.latest)["containerID"]).rpartition("/")[2]

    async def build(self) -> "PodInstance":
        order = PodOrder(None if self._has_volume else layout.scratch(self._spec))
        try:
            self.stream = await self.open()
            await handshake.shake_hands(
                self.stream, order, PodReport, self._judge, _no_report, self.explain, also=("stockade.jail.rootfs",)
            )
        except BaseException:
            await self.destroy()
            if hasattr(self, "stream"):
                self.stream.close()
            raise
        return self

    async def _judge(self, report: PodReport) -> Standalone:
        if not (report.has_namespaces or self._has_volume):
            raise _CannotMount
        self._check_walls(report)
        has_ip, network = await self._cut_off(report.has_namespaces)
        self.no_ports = None if has_ip else _without_ip("ports")
        runtime_class = self._options.runtime_class
        holder = f"the runtime of {runtime_class}" if runtime_class else f"cgroup v{report.cgroup_version}"
        self.limits = {
            "memory": holder,
            "cpus": holder,
            "processes": "rlimit",
            "disk": "tmpfs, bytes only" if self._has_volume else "tmpfs",
            "max_file_size": "rlimit",
            "network": network,
        }
        rlimits = {"RLIMIT_NPROC": self._spec.processes, "RLIMIT_MSGQUEUE": 0}
        may_be_gvisor = runtime_class is not None
        return handshake.container_order(self._spec, "The node", report.machine, rlimits, may_be_gvisor, has_ip)

    def _check_walls(self, report: PodReport) -> None:
        """A node's configuration, or an image's volumes, can undo a pod's manifest without saying so."""
        spec = self._spec
        if report.has_capabilities:
            raise BackendUnavailable("The node left the pod some capabilities. Check its runtime's configuration.")
        expected = {*layout.writable_folders(spec), *(spec.listed_folders or ()), _HOLDS_NO_DATA}
        if others := sorted(set(report.writable) - expected):
            raise BackendUnavailable(
                f"`disk` cannot hold, since the pod can also write to {plain(', '.join(others))}. Use an image "
                "with no VOLUME, and check the node's runtime."
            )
        if self._options.runtime_class:
            return  # a kernel of the pod's own does not show the node's cgroups
        memory, quota = report.memory or "0", report.cpu_quota
        if not memory.isdecimal() or int(memory) > spec.memory:
            raise BackendUnavailable("The node does not enforce `memory` as it was asked. Check its memory cgroup.")
        if quota in ("max", "-1") and report.cores > math.ceil(spec.cpus):
            raise BackendUnavailable("The node does not enforce `cpus`. Turn on its kubelet's cpuCFSQuota.")

    async def _cut_off(self, has_own_network: bool) -> tuple[bool, str]:
        """Whether the guest may have IP sockets, and what then keeps it off the cluster's network."""
        if has_own_network:
            return True, "network namespace"
        if self._options.network_policy_enforced:
            policies = await self._cluster.api.list("networkpolicies")
            manifest.check_network_policies(policies["items"], self.latest["metadata"]["labels"])
            return True, "NetworkPolicy, on the operator's word"
        if self._spec.uses_network or self._spec.desktop:
            raise BackendUnavailable(_without_ip("a desktop" if self._spec.desktop else "`allowed_domains`"))
        return False, "seccomp, with no IP sockets"


def _without_ip(wanted: str) -> str:
    return (
        f"Kubernetes cannot give {wanted} here: the pod may not make a network namespace, so it is denied IP sockets. "
        "Install deploy/kubernetes/node/stockade.json and set `seccomp_profile`, or set `network_policy_enforced` if "
        "the cluster enforces deploy/kubernetes/20-deny-all.yaml."
    )


def _no_report(line: bytes) -> str:
    return "The pod's Python did not start"

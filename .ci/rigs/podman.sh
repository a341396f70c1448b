#!/usr/bin/env bash
# A private Podman service for tests. Needs root.
#   eval "$(.ci/rigs/podman.sh start DIR)"; ...; .ci/rigs/podman.sh stop DIR
set -euo pipefail
source "$(dirname "$0")/enclosure.sh"

serve() {
    # crun refuses hybrid cgroups, and Podman's usual ulimits may be above our hard ones.
    cat >"$dir/state/containers.conf" <<CONF
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_config_dir = "$dir/state/networks"
CONF
    CONTAINERS_CONF=$dir/state/containers.conf exec podman --root "$dir/state/data" --runroot /run/containers \
        --tmpdir /run/libpod system service --time 0 "unix://$socket"
}

exports() { printf 'export STOCKADE_TEST_PODMAN_HOST=%q\n' "unix://$socket"; }

main "$@"

#!/usr/bin/env bash
# A private Docker daemon for tests, with gVisor as the runtime "runsc". Needs root.
#   eval "$(.ci/rigs/docker.sh start DIR)"; ...; .ci/rigs/docker.sh stop DIR
set -euo pipefail
source "$(dirname "$0")/enclosure.sh"

serve() {
    local runtimes=
    if command -v runsc >/dev/null; then
        # The daemon's network namespace has no device for gVisor's own network stack to take over.
        runtimes="\"runsc\": {\"path\": \"$(command -v runsc)\", \"runtimeArgs\": [\"--network=none\"]}"
    fi
    echo "{\"runtimes\": {$runtimes}, \"deprecated-key-path\": \"$dir/state/key.json\"}" >"$dir/state/daemon.json"
    exec dockerd --config-file "$dir/state/daemon.json" --host "unix://$socket" --pidfile /run/docker.pid \
        --data-root "$dir/state/data" --exec-root /run/docker --exec-opt native.cgroupdriver=cgroupfs \
        --iptables=false --bridge=none --ip-forward=false --ip-masq=false --oom-score-adjust=0
}

exports() { printf 'export STOCKADE_TEST_DOCKER_HOST=%q\n' "unix://$socket"; }

main "$@"

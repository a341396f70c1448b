#!/usr/bin/env bash
# A private Slurm of two nodes for tests, with the qsub wrappers. Needs root, and the checkout's .venv.
#   .ci/rigs/slurm.sh start DIR; .ci/rigs/slurm.sh run DIR COMMAND...; .ci/rigs/slurm.sh stop DIR
# The cluster has a network of its own, so `run` is its login node: it runs COMMAND there, as a plain user.
set -euo pipefail
source "$(dirname "$0")/enclosure.sh"

checkout=$(realpath "$(dirname "$0")/../..")
python=${VENV:-$checkout/.venv}/bin/python
user=60599
home=/var/lib/tester

configure() {
    cat <<CONF
ClusterName=rig
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge/munge.socket.2
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
MailProg=/bin/true
NodeName=DEFAULT CPUs=32 RealMemory=65536
NodeName=n1 NodeAddr=127.0.0.1 NodeHostname=login Port=6821
NodeName=n2 NodeAddr=127.0.0.1 NodeHostname=login Port=6822
PartitionName=main Nodes=n1,n2 Default=YES PriorityTier=2 PreemptMode=OFF
PartitionName=spot Nodes=n2 PriorityTier=1
PartitionName=grace Nodes=n2 PriorityTier=1 PreemptMode=CANCEL GraceTime=5
PartitionName=closed Nodes=n1 State=DOWN
CONF
}

# The interpreter or the checkout may lie in a folder that only root can enter.
serve() {
    exec "$python" - "$checkout" unshare --uts bash "$checkout/.ci/rigs/slurm.sh" daemons "$dir" <<'PYTHON'
import os, sys
sys.path.insert(0, f"{sys.argv[1]}/tests/support")
from as_plain_user import needed_folders, open_the_way_to
os.umask(0o022)
open_the_way_to(needed_folders())
os.execvp(sys.argv[2], sys.argv[2:])
PYTHON
}

daemons() {
    local file
    hostname login
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # without a second address, no name resolves
    mkdir -p /run/munge /run/slurm/{state,n1,n2,bin} "$home"
    install "$checkout/.ci/rigs/qsub.py" /run/slurm/bin/qsub
    { cat /etc/passwd; echo "tester:x:$user:$user::$home:/bin/sh"; } >/run/passwd
    { cat /etc/group; echo "tester:x:$user:"; } >/run/group
    printf '127.0.0.1 localhost login\n::1 localhost\n' >/run/hosts
    for file in passwd group hosts; do mount --bind "/run/$file" "/etc/$file"; done
    mount -t tmpfs -o mode=755 tmpfs /etc/slurm
    configure >/etc/slurm/slurm.conf
    chown "$user:$user" "$home"
    (umask 077 && head -c 128 /dev/urandom >/run/munge/key)
    munged --force --key-file=/run/munge/key --seed-file=/run/munge/seed --log-file=/run/munge/log
    env -i PATH="$PATH" slurmctld -D -c &
    env -i PATH="$PATH" slurmd -D -N n1 &
    env -i PATH="$PATH" slurmd -D -N n2 &
    touch "$dir/state/serving"
    wait -n
}

# Runs a command as root, in the namespaces of the daemons.
inside() {
    local first
    first=$(pgrep -P "$(<"$dir/pid")") && first=$(pgrep -o -P "$first" -f ' daemons ') || return
    nsenter --target "$first" --mount --net --pid --uts --wdns="$PWD" "$@"
}

answers() {
    [[ -f $dir/state/serving ]] && [[ $(cd / && inside sinfo -h -p main -t idle,mix,alloc -N | wc -l) == 2 ]]
} 2>/dev/null

exports() { printf 'export STOCKADE_TEST_SLURM_RIG=%q\n' "$dir"; }

# No index can be reached from the cluster, so what the tests of package sets install is put in a cache first.
fill_cache() (
    cd "$checkout"
    mapfile -t wanted < <("$python" -c 'from stockade.backends.shared.packages import FOR_THE_GUEST as each; print(*each, sep="\n")')
    "$python" -m uv pip install --quiet --python "$python" --cache-dir "$dir/state/uv" --link-mode=copy \
        --target "$dir/state/unused" six "${wanted[@]}"
    inside sh -c 'cp -a "$0" "$1/uv" && chown -R tester: "$1/uv"' "$dir/state/uv" "$home"
)

run() {
    [[ -d $dir/state/uv ]] || fill_cache
    inside setpriv --reuid=$user --regid=$user --clear-groups env -u STOCKADE_HOME -u STOCKADE_CGROUP -u TMPDIR \
        PATH="/run/slurm/bin:$PATH" HOME=$home USER=tester LOGNAME=tester STOCKADE_TEST_SLURM=1 \
        UV_OFFLINE=1 UV_CACHE_DIR=$home/uv HYPOTHESIS_STORAGE_DIRECTORY=$home/hypothesis PYTEST_DEBUG_TEMPROOT=$home \
        PYTEST_ADDOPTS="${PYTEST_ADDOPTS:-} -o cache_dir=$home/pytest-cache" "$@"
}

case ${1:-} in
run | inside | daemons)
    dir=$(realpath -m "${2:?usage: $0 run DIR COMMAND...}")
    [[ $1 == daemons ]] || is_running || { echo "No cluster runs in $dir." >&2; exit 1; }
    "$1" "${@:3}"
    ;;
*) main "$@" ;;
esac

# shellcheck shell=bash
# Sourced by docker.sh and podman.sh, which define `serve` (runs the daemon) and `exports`.
#
# The daemon gets mount, network, PID and cgroup namespaces of its own. What it takes for the root cgroup is a child
# of ours, and ending the first process of its PID namespace ends every container, shim and mount with it.

# Prints "mount point, type, options, our cgroup" for each hierarchy.
hierarchies() {
    local point type options controllers path
    while read -r _ point type options _; do
        [[ $type == cgroup* && $point == /sys/fs/cgroup* ]] || continue
        while IFS=: read -r _ controllers path; do
            if [[ $type == cgroup2 && -z $controllers ]]; then
                echo "$point $type rw $point${path%/}"
            elif [[ $type == cgroup && -n $controllers && ,$options, == *,$controllers,* ]]; then
                echo "$point $type $controllers $point${path%/}"
            fi
        done </proc/self/cgroup
    done </proc/self/mounts
}

enter_cgroups() {
    local ours child file
    while read -r _ _ _ ours; do
        child=$ours/stockade-rig-$$
        mkdir "$child"
        echo "$child" >>"$dir/cgroups"
        for file in cpuset.cpus cpuset.mems; do
            [[ ! -f $ours/$file || ! -f $child/tasks ]] || cat "$ours/$file" >"$child/$file"
        done
        echo $$ >"$child/cgroup.procs"
    done <"$dir/hierarchies"
}

mount_private_folders() {
    local point type options
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /var/lib
    mount -t tmpfs tmpfs /dev/shm
    umount -R /sys/fs/cgroup
    mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
    while read -r point type options _; do
        mkdir -p "$point"
        mount -t "$type" -o "$options" "$type" "$point"
    done <"$dir/hierarchies"
    # Cgroup v2 gives controllers only to the children of a cgroup that has no processes.
    if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
        mkdir /sys/fs/cgroup/daemon
        echo 1 >/sys/fs/cgroup/daemon/cgroup.procs
    fi
}

is_running() { [[ -f $dir/pid ]] && grep -qzxF -- "$dir" "/proc/$(<"$dir/pid")/cmdline" 2>/dev/null; }

answers() {
    python3 - "$socket" 2>/dev/null <<'PYTHON'
import socket, sys
with socket.socket(socket.AF_UNIX) as engine:
    engine.settimeout(5)
    engine.connect(sys.argv[1])
    engine.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
    sys.exit(b" 200 " not in engine.recv(100))
PYTHON
}

start() {
    if ! is_running; then
        mkdir -p "$dir"
        hierarchies >"$dir/hierarchies"
        setsid bash "$0" enclose "$dir" </dev/null >"$dir/log" 2>&1 &
    fi
    for _ in {1..300}; do
        if answers; then exports; return; fi
        sleep 0.1
    done
    echo "The engine did not start. Its log ends:" >&2
    tail -n 20 "$dir/log" >&2
    stop
    return 1
}

stop() {
    local child
    [[ -f $dir/hierarchies ]] || return 0
    if is_running; then kill -KILL "$(<"$dir/pid")"; fi
    [[ ! -f $dir/cgroups ]] || while read -r child; do
        for _ in {1..100}; do
            [[ -d $child ]] || break
            find "$child" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
        done
        [[ ! -d $child ]] || { echo "$child is still in use." >&2; return 1; }
    done <"$dir/cgroups"
    rm -rf --one-file-system "$dir"/{state,hierarchies,cgroups,pid,log} "$socket"
    rmdir --ignore-fail-on-non-empty "$dir"
}

main() {
    (($# == 2)) || { echo "usage: $0 start|stop DIR" >&2; exit 2; }
    dir=$(realpath -m "$2")
    socket=$dir/engine.sock
    case $1 in
    start) start ;;
    stop) stop ;;
    enclose)
        echo $$ >"$dir/pid"
        enter_cgroups
        exec unshare --mount --net --pid --cgroup --fork --kill-child --mount-proc bash "$0" init "$dir"
        ;;
    init)
        mount_private_folders
        mkdir -p "$dir/state"
        cd "$dir/state" # conmon leaves a file in its working folder after a memory kill
        serve &
        wait $!
        ;;
    *) main ;;
    esac
}

#!/usr/bin/env bash
# Runs the native backend's tests on Debian's stock kernel, with systemd and cgroup v2, in an emulated VM that has no
# network device. Needs root, Debian, mmdebstrap, QEMU and the checkout's .venv. Too slow for .ci/run.
#   .ci/cgroup_v2.sh DIR [PYTEST_ARGUMENT...]
# DIR keeps the VM's disk for the next run. USERS="root" or USERS="plain" runs half.
set -euo pipefail
umask 022

checkout=$(realpath "$(dirname "$0")/..")
venv=${VENV:-$checkout/.venv}
folder=$(realpath -m "${1:?Name a folder for the disk of the VM.}")
shift
(($#)) || set -- tests/conformance tests/native
source /etc/os-release

build_disk() {
    local root=$folder/root
    local packages=linux-image-cloud-amd64,systemd-sysv,dbus-user-session,libpam-systemd,python3,libseccomp2,libstdc++6
    packages+=,ca-certificates,curl,git,procps,tzdata
    rm -rf --one-file-system "$root"
    mmdebstrap --quiet --variant=minbase --include="$packages" "$VERSION_CODENAME" "$root" ${STOCKADE_DEBIAN_MIRROR:-}
    chroot "$root" useradd --create-home --shell /bin/bash plain
    copy_venv "$root"
    cat >"$root/etc/systemd/system/suite.service" <<'UNIT'
[Unit]
Wants=dbus.service systemd-logind.service systemd-user-sessions.service
After=dbus.service systemd-logind.service systemd-user-sessions.service
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
ExecStart=tar -xf /dev/vdb -C /opt
ExecStart=bash /opt/checkout/.ci/cgroup_v2/inside.sh
StandardOutput=tty
OOMPolicy=continue
UNIT
    cp "$root"/boot/vmlinuz-* "$folder/kernel"
    cp "$root"/boot/initrd.img-* "$folder/initrd"
    mke2fs -q -F -t ext4 -d "$root" "$folder/disk.new" 8G
    mv "$folder/disk.new" "$folder/disk"
    rm -rf --one-file-system "$root"
}

# The VM uses Debian's Python with the packages that the checkout's venv has.
copy_venv() {
    local version
    version=$(chroot "$1" /usr/bin/python3 -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
    [[ -d $venv/lib/$version ]] || { echo "Set VENV to a venv of $version, which is Debian's." >&2; exit 1; }
    chroot "$1" /usr/bin/python3 -m venv --without-pip /opt/venv
    cp -a "$venv/lib/$version/site-packages" "$1/opt/venv/lib/$version/"
    cp -an "$venv"/bin/* "$1/opt/venv/bin/"
    find "$1/opt/venv/bin" -type f -size -8k -exec sed -i '1s|^#!.*python.*|#!/opt/venv/bin/python|' {} +
    rm -f "$1/opt/venv/lib/$version"/site-packages/*stockade*.pth
    echo /opt/checkout/src >"$1/opt/venv/lib/$version/site-packages/stockade.pth"
    chmod -R a+rX "$1/opt/venv"
}

pack_checkout() {
    local job=$folder/job
    rm -rf "$job"
    mkdir -p "$job/checkout"
    tar -C "$checkout" --exclude=__pycache__ -c .ci src tests pyproject.toml | tar -C "$job/checkout" -x
    "$venv/bin/python" -m compileall -q -s "$job" -p /opt "$job/checkout/src"
    echo "users=(${USERS:-root plain}) arguments=(${*@Q})" >"$job/settings"
    tar -C "$job" --mode=a+rX -cf "$folder/job.tar" checkout settings
}

# With -icount the VM's clock counts instructions, so a busy host makes the run longer but misses no deadline.
boot() {
    local quicker="mitigations=off norandmaps init_on_alloc=0"
    nice -n 10 qemu-system-x86_64 -accel tcg -icount shift=0 -cpu Westmere -smp 1 -m 4096 \
        -nodefaults -nic none -no-reboot -display none -serial stdio \
        -kernel "$folder/kernel" -initrd "$folder/initrd" \
        -append "root=/dev/vda rw console=ttyS0 quiet loglevel=1 panic=-1 $quicker systemd.unit=suite.service" \
        -drive "file=$folder/disk,format=raw,if=virtio,snapshot=on" \
        -drive "file=$folder/job.tar,format=raw,if=virtio,readonly=on" </dev/null
}

mkdir -p "$folder"
[[ -f $folder/disk ]] || build_disk
pack_checkout "$@"
boot | tee "$folder/console.log"
grep -q '^== Passed' "$folder/console.log"

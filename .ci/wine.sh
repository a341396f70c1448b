#!/usr/bin/env bash
# Runs tests/platforms/journey.py in Windows's own Python under Wine, which reaches the Docker rig by Docker Desktop's
# named pipe. Needs root on x86-64 Debian, mmdebstrap, micromamba, the checkout's .venv, STOCKADE_TEST_DOCKER_HOST and
# the default image. Too slow for .ci/run.
#   .ci/wine.sh DIR [STEP...]
# DIR keeps Wine and Python for the next run.
set -euo pipefail
umask 022

checkout=$(realpath "$(dirname "$0")/..")
tools=${VENV:-$checkout/.venv}/bin
root=$(realpath -m "${1:?Name a folder for Wine.}")
engine=${STOCKADE_TEST_DOCKER_HOST:?Start .ci/rigs/docker.sh first.}
shift

if [[ ! -d $root/work/wheels ]]; then
    # Debian 12's Wine is too old for uv.
    mmdebstrap --quiet --variant=essential --include=wine,wine64,socat trixie "$root" ${STOCKADE_DEBIAN_MIRROR:-}
    CONDA_OVERRIDE_WIN=10 micromamba create --yes --quiet --prefix "$root/python" --platform win-64 \
        --override-channels -c conda-forge python=3.12
    "$tools/uv" pip install --quiet --python "$tools/python" --python-version 3.12 --python-platform windows \
        --target "$root/python/Lib/site-packages" -c "$checkout/.ci/constraints.txt" \
        -r "$checkout/pyproject.toml" --extra mcp --extra secrets --extra server trustme
    cp "$root/python/Lib/site-packages/bin/uv.exe" "$root/python/Scripts/"
    "$tools/python" -m pip download --quiet --only-binary :all: --dest "$root/work/wheels" \
        ipython matplotlib-inline pip tabulate threadpoolctl
fi

# As after a build on Windows, the engine has the image and the host has only its name.
DOCKER_HOST=$engine "$tools/stockade" run --backend docker -c pass
mkdir -p "$root"/{checkout,work/home/cache/images}
cp -r "$("$tools/python" -c 'from stockade.backends.images import store; print(store.folder())')/names" \
    "$root/work/home/cache/images/"
touch "$root/engine.sock"

# The engine's port exists only in this network namespace, which has nothing but loopback.
exec unshare --mount --pid --net --fork --kill-child bash -euc '
    root=$1
    ip link set lo up
    mount --rbind /dev "$root/dev"
    mount -t proc proc "$root/proc"
    mount --bind -o ro "$2" "$root/checkout"
    mount --bind "$3" "$root/engine.sock"
    shift 3
    chroot "$root" socat -t 30 TCP-LISTEN:2375,bind=127.0.0.1,fork,nodelay UNIX-CONNECT:/engine.sock &
    chroot "$root" env -i HOME=/root PATH=/usr/bin LANG=C.UTF-8 WINEDEBUG=-all WINEPATH=Z:/python/Library/bin \
        PYTHONPATH=Z:/checkout/src PYTHONPYCACHEPREFIX=Z:/bytecode STOCKADE_HOME=Z:/work/home \
        UV_OFFLINE=1 UV_FIND_LINKS=Z:/work/wheels wine /python/python.exe \
        Z:/checkout/tests/platforms/pipe_relay.py 2375 Z:/checkout/tests/platforms/journey.py "$@" </dev/null 2>&1 | cat
    exit "${PIPESTATUS[0]}"
' - "$root" "$checkout" "${engine#unix://}" "$@"

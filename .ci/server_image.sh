#!/usr/bin/env bash
# Builds deploy/kubernetes/Dockerfile as localhost/stockade:server in the Docker rig, and loads it into the Kubernetes
# rig. The rigs reach no registry or index, so the base is the default image with no package but pip, and with wheels.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022
export DOCKER_HOST=$STOCKADE_TEST_DOCKER_HOST
added=$(mktemp -d)
trap 'rm -rf "$added"' EXIT

root=$(.venv/bin/python -c 'from stockade.backends import images; print(images.rootfs(None, None))')
packages=./opt/stockade/site-packages
version=$(chroot "$root" /usr/bin/python3 -B -c 'import sys; print("%d.%d" % sys.version_info[:2])')
.venv/bin/python -m pip download --quiet --only-binary :all: --python-version "$version" -c .ci/constraints.txt \
    --dest "$added/wheels" hatchling '.[server,kubernetes]'
mkdir -p "$added/$packages/bin"
cp -a "$root/$packages/pip" "$added/$packages"
cp -a "$root/$packages/bin/pip" "$added/$packages/bin"
chmod 755 "$added"
tar --create --file "$added/base.tar" --directory "$root" --exclude "$packages" --exclude ./usr/local/bin/'[!p]*' .
tar --append --file "$added/base.tar" --directory "$added" ./wheels "$packages"
docker import --change 'ENV PATH=/usr/local/bin:/usr/bin:/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels' \
    "$added/base.tar" localhost/python:slim

docker build --network none --build-arg BASE=localhost/python:slim --file deploy/kubernetes/Dockerfile \
    --tag localhost/stockade:server . >"$added/log" 2>&1 || { cat "$added/log"; exit 1; }
docker save localhost/stockade:server | .ci/rigs/kubernetes.sh load "$(dirname "$STOCKADE_TEST_KUBERNETES")"

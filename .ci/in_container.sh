#!/usr/bin/env bash
# Installs the wheel $1 in a container with Docker's defaults, where user namespaces are refused. There it runs the
# README's first example, `stockade doctor` and the threat tests, as root and as a plain user. Needs .ci/rigs/docker.sh.
set -euo pipefail
wheel=$(realpath "$1")
cd "$(dirname "$0")/.."
export DOCKER_HOST=$STOCKADE_TEST_DOCKER_HOST
given=$(mktemp -d)
container=
trap 'rm -rf "$given"; [[ -z $container ]] || docker rm --force "$container" >/dev/null' EXIT

# A first sandbox loads the default image into the engine.
image=$(.venv/bin/python - <<'PYTHON'
import docker, stockade
with stockade.Sandbox(backend=stockade.DockerBackend(spares=0)) as box:
    print(docker.from_env().containers.get(box._core._guest.instance.container_id).image.id)
PYTHON
)
container=$(docker run --detach --user 0 --entrypoint sleep "$image" 3600)
docker exec "$container" python3 -m venv --without-pip /venv
python=/venv/bin/python

# The rig has no network, so the wheels are carried in.
tools=(pytest pytest-asyncio pytest-timeout)
version=$(docker exec "$container" $python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
.venv/bin/python -m pip download --quiet --only-binary :all: --python-version "$version" -c .ci/constraints.txt \
    --dest "$given/wheels" "${wheel}[data]" "${tools[@]}"
git ls-files -z README.md pyproject.toml .ci/check_installed.py tests/{conftest.py,support,conformance} |
    xargs -0 cp --parents --target-directory "$given"
cp .venv/bin/uv "$given"
chmod -R a+rX "$given"
docker cp "$given" "$container:/checkout"
docker exec "$container" /checkout/uv pip install --quiet --python $python --compile-bytecode --no-index \
    --find-links /checkout/wheels "/checkout/wheels/$(basename "$wheel")[data]" "${tools[@]}"

check() {
    local inside=(docker exec --user "$1" --env "HOME=$2" --workdir /checkout)
    "${inside[@]}" "$container" $python -I .ci/check_installed.py README.md landlock
    "${inside[@]}" "$container" $python -m stockade doctor
    "${inside[@]}" --env STOCKADE_MUST_WORK=1 --env STOCKADE_TEST_IN_CONTAINER=1 \
        --env STOCKADE_TEST_BACKENDS=landlock "$container" $python -m pytest -q -p no:cacheprovider tests/conformance/threats
}
docker exec "$container" install -d -o 1500 -g 1500 /home/plain
check 0 /root &
as_root=$!
check 1500:1500 /home/plain
wait $as_root

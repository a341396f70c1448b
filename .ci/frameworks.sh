#!/usr/bin/env bash
# Tests the adapters with the real frameworks, in environments of their own. Run `make install` first.
#   .ci/frameworks.sh [PYTEST_ARGUMENTS]
#   .ci/frameworks.sh --renew-pins
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022 # when root runs Stockade the guest is another user, who must be able to read the packages

tools=${VENV:-.venv}/bin

if [[ ${1:-} == --renew-pins ]]; then
    for wanted in .ci/frameworks/*.in; do
        "$tools/uv" pip compile --quiet --upgrade --python "$tools/python" --no-annotate \
            --custom-compile-command ".ci/frameworks.sh --renew-pins" \
            pyproject.toml "$wanted" --output-file "${wanted%.in}.txt"
    done
    exit
fi

scratch=$(mktemp -d)
chmod 755 "$scratch"
trap 'rm -rf "$scratch"' EXIT

# A network with only loopback holds the tests' child processes too. Making one needs root.
offline=()
if unshare --net ip link set lo up 2>/dev/null; then
    offline=(unshare --net sh -c 'ip link set lo up && exec "$@"' sh)
fi

# Takes the name of the pins, the extras, and pytest's arguments.
check() {
    local python=$scratch/$1/bin/python
    "$tools/uv" venv --quiet --python "$tools/python" "$scratch/$1"
    # Resolving the extras too shows that the core installs beside each framework.
    "$tools/uv" pip install --quiet --python "$python" --requirement ".ci/frameworks/$1.txt" --editable ".[$2]"

    # Only the plug-ins that are named are loaded, and a connection to anywhere but loopback fails.
    STOCKADE_TEST_FRAMEWORKS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "${offline[@]}" "$python" -m pytest -q \
        -p pytest_asyncio.plugin -p pytest_timeout -p pytest_socket --allow-hosts=127.0.0.1 --allow-unix-socket \
        "${@:3}" || (($? == 5 && selects)) # 5 says that the arguments chose none of these tests
}

selects=$#
check requirements langchain,deepagents,crewai,autogen tests/frameworks --ignore tests/frameworks/workspaces "$@"
check workspaces inspect-ai,openai-agents,pydantic-ai,smolagents tests/frameworks/workspaces "$@"

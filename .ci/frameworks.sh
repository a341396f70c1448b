#!/usr/bin/env bash
# Tests the adapters with the real frameworks, in an environment of their own. Run `make install` first.
#   .ci/frameworks.sh [PYTEST_ARGUMENTS]
#   .ci/frameworks.sh --renew-pins
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022 # when root runs Stockade the guest is another user, who must be able to read the packages

tools=${VENV:-.venv}/bin
pins=.ci/frameworks/requirements.txt

if [[ ${1:-} == --renew-pins ]]; then
    "$tools/uv" pip compile --quiet --upgrade --python "$tools/python" --no-annotate \
        --custom-compile-command ".ci/frameworks.sh --renew-pins" \
        pyproject.toml .ci/frameworks/requirements.in --output-file "$pins"
    exit
fi

scratch=$(mktemp -d)
chmod 755 "$scratch"
trap 'rm -rf "$scratch"' EXIT

"$tools/uv" venv --quiet --python "$tools/python" "$scratch/venv"
# Resolving the extras too shows that the core installs beside each framework.
"$tools/uv" pip install --quiet --python "$scratch/venv/bin/python" --requirement "$pins" \
    --editable ".[langchain,deepagents,crewai,autogen]"

# Only the plug-ins that are named are loaded, and a connection to anywhere but loopback fails.
STOCKADE_TEST_FRAMEWORKS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$scratch/venv/bin/python" -m pytest -q \
    -p pytest_asyncio.plugin -p pytest_timeout -p pytest_socket --allow-hosts=127.0.0.1 --allow-unix-socket \
    tests/frameworks "$@"

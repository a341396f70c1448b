# What .ci/cgroup_v2.sh runs in the VM: the tests, in a login session of each user.
set -u
source /opt/settings
failed=0

as() {
    runuser --login "$1" --command "cd /opt/checkout && STOCKADE_MUST_WORK=1 STOCKADE_TEST_BACKENDS=native \
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=/opt/checkout/.ci/cgroup_v2 /opt/venv/bin/python $2" 2>&1 | cat
    ((PIPESTATUS[0] == 0)) || failed=1
}

for user in "${users[@]}"; do
    echo "== $user, on Linux $(uname -r), with $(stat -f -c %T /sys/fs/cgroup)"
    as "$user" .ci/cgroup_v2/check_scope.py
    as "$user" "-m pytest -p pytest_asyncio.plugin -p pytest_timeout -p emulated -p no:cacheprovider \
        -v --tb=short -m 'not index' ${arguments[*]@Q}"
done
((failed)) && echo "== Failed" || echo "== Passed"

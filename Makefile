# Every target does its own set-up. It needs Python 3.11 or later; choose one with `make PYTHON=python3.12`.
VENV ?= .venv
PYTHON ?= $(shell for each in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$each -c '$(NEW_ENOUGH)' 2>/dev/null && echo $$each && break; done)
PIP_FLAGS ?=
PYTEST_FLAGS ?= -q -n 2
ENGINES ?= docker podman docker-runsc gvisor qemu kubernetes kubernetes-stock e2b
# The folder in which .ci/rigs/slurm.sh has started its cluster.
SLURM_RIG ?=

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest $(PYTEST_FLAGS)
NATIVE_TESTS := tests/conformance tests/native tests/gate
WALL_TESTS := $(addprefix tests/conformance/,threats test_user_cases.py test_mounts.py test_paths.py test_network.py \
	test_lifecycle.py test_recovery.py test_project.py)
ENGINE_TESTS := tests/docker tests/gvisor tests/images tests/microvm tests/pods tests/hosted tests/platforms
INSTALLED := $(VENV)/.installed-dev
NEW_ENOUGH := import sys; sys.exit(sys.version_info < (3, 11))

.PHONY: demo test test-native test-landlock test-parts test-engines test-schedulers lint filters machine-code install
.PRECIOUS: $(BIN)/pip

demo: $(VENV)/.installed-data
	$(BIN)/python examples/analyse_csv.py

test: test-native test-landlock test-parts test-engines test-schedulers

# Root and a plain user are confined by different means, so root takes the tests of the walls as both.
test-native test-parts: export STOCKADE_TEST_BACKENDS = native
test-native: $(INSTALLED)
	$(PYTEST) $(NATIVE_TESTS)
ifeq ($(shell id -u),0)
	$(BIN)/python tests/support/as_plain_user.py $(PYTEST) $(if $(STOCKADE_TEST_ALL),tests/conformance,$(WALL_TESTS)) tests/native
endif

# The older versions of Landlock are imitated, and take only what depends on the version.
test-landlock: $(INSTALLED)
	STOCKADE_TEST_BACKENDS=landlock,landlock-3,landlock-4,landlock-6 $(PYTEST) tests/conformance tests/landlock
ifeq ($(shell id -u),0)
	STOCKADE_TEST_BACKENDS=landlock $(BIN)/python tests/support/as_plain_user.py $(PYTEST) \
		$(if $(STOCKADE_TEST_ALL),tests/conformance,tests/conformance/threats) tests/landlock
endif

# The rest that needs no engine: the channel, the command line, tools, batches, the server, the console and the desktop.
test-parts: $(INSTALLED)
	$(PYTEST) $(addprefix --ignore=,$(NATIVE_TESTS) $(ENGINE_TESTS) tests/landlock tests/schedulers)
	STOCKADE_TEST_BACKENDS=restored $(PYTEST) tests/conformance/threats
ifeq ($(shell id -u),0)
	$(BIN)/python tests/support/as_plain_user.py $(PYTEST) tests/project tests/snapshots -k 'not its_threads'
endif

# Skips each engine that is absent, and says so. One at a time, so that an emulated VM starves no other's deadlines.
test-engines: $(ENGINES:%=conformance-%) $(INSTALLED)
	$(PYTEST) $(ENGINE_TESTS)

conformance-%: $(INSTALLED)
	STOCKADE_TEST_BACKENDS=$* $(PYTEST) tests/conformance

# The cluster has a network of its own, so these run on its login node. Without it they skip.
test-schedulers: ON_CLUSTER = $(if $(SLURM_RIG),.ci/rigs/slurm.sh run $(SLURM_RIG)) env
test-schedulers: $(INSTALLED)
	$(ON_CLUSTER) $(PYTEST) tests/schedulers
	$(ON_CLUSTER) STOCKADE_TEST_BACKENDS=slurm $(PYTEST) tests/conformance
	$(ON_CLUSTER) STOCKADE_TEST_BACKENDS=slurm-jobs,pbs-jobs $(PYTEST) tests/conformance/test_user_cases.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The system call filters, from the policy in linux/seccomp.py. A test fails while they are stale.
filters: $(INSTALLED)
	$(BIN)/python .ci/filters.py >$(VENV)/compiled_filters.py
	$(BIN)/ruff format --quiet --config pyproject.toml $(VENV)/compiled_filters.py
	mv $(VENV)/compiled_filters.py src/stockade/linux/

# The few routines of exact snapshots that are in C. A test fails while this is stale.
machine-code: $(INSTALLED)
	$(BIN)/python .ci/machine_code.py >$(VENV)/machine_code.py
	mv $(VENV)/machine_code.py src/stockade/guest/python/snapshots/

install: $(INSTALLED)

# When root runs Stockade the guest is another user, who must be able to read the packages: hence the umask.
# pip compiles no editable package, and a host that forbids Python to do it would pay a second in each process.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	umask 022 && $(BIN)/python -m pip install --quiet $(PIP_FLAGS) -e ".[$*]"
	umask 022 && $(BIN)/python -m compileall -q src
	@touch $@

# Debian and Ubuntu ship Python without ensurepip. A pip of the system's can stand in for it.
$(BIN)/pip:
	@python="$(PYTHON)"; umask 022; \
	if ! "$$python" -c '$(NEW_ENOUGH)' 2>/dev/null; then \
		echo "Stockade needs Python 3.11 or later. Install it, or name it: make PYTHON=/path/to/python" >&2; \
		exit 1; \
	elif "$$python" -c 'import ensurepip' 2>/dev/null; then \
		"$$python" -m venv $(VENV); \
	elif "$$python" -m pip --version >/dev/null 2>&1; then \
		"$$python" -m venv --without-pip $(VENV) && "$$python" -m pip --python $(BIN)/python install --quiet pip; \
	else \
		package=$$("$$python" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])'); \
		echo "$$python has neither ensurepip nor pip. On Debian or Ubuntu: sudo apt install $$package" >&2; \
		exit 1; \
	fi

import contextlib

import pytest
from support import backends

from stockade import Policy, Sandbox


@pytest.fixture(params=backends.CHOSEN)
def backend(request):
    return backends.require(request.param)


@pytest.fixture
def slowness(request):
    return backends.VARIANTS[request.node.callspec.params["backend"]].slowness


@pytest.fixture(scope="session")
def image():
    with Sandbox(backend="native") as box:
        box.run_code("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()")
        snapshot = box.snapshot()
    if not snapshot.exact:
        backends.skip_unless_it_must_work("this host has no exact snapshots")
    return snapshot


@pytest.fixture
def origin(request):
    """Further arguments for each sandbox."""
    is_restored = backends.VARIANTS[request.node.callspec.params["backend"]].is_restored
    return {"snapshot": request.getfixturevalue("image")} if is_restored else {}


def as_it_should_start(box, origin):
    assert not origin or box.info().restored.exact
    return box


@pytest.fixture
def make_box(make_box, slowness, origin):
    """Stretches the default `timeout`, and leaves alone one that a test or its policy sets."""
    stretched = {"timeout": Policy().timeout * slowness} if slowness > 1 else {}
    return lambda *args, **keys: as_it_should_start(
        make_box(*args, **origin, **(keys if args else stretched | keys)), origin
    )


@pytest.fixture(scope="module")
def kept_boxes():
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def shared_box(request, backend, slowness, origin, kept_boxes):
    """One sandbox for all the cases of a table that leave nothing behind, since most engines take a second to start."""
    boxes, stack = kept_boxes
    key = request.node.originalname, request.node.callspec.params["backend"]
    if key not in boxes or boxes[key].status == "closed":
        stack.close()
        boxes[key] = stack.enter_context(Sandbox(backend=backend, timeout=Policy().timeout * slowness, **origin))
    return as_it_should_start(boxes[key], origin)


@pytest.fixture
def exposed(request, backend):
    return backends.VARIANTS[request.node.callspec.params["backend"]].exposes


@pytest.fixture
def resolves_names(request):
    return backends.VARIANTS[request.node.callspec.params["backend"]].resolves_names


@pytest.fixture
def weaker(request, backend):
    return backends.VARIANTS[request.node.callspec.params["backend"]].weaker


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that needs what its backend cannot do is not skipped: it must end in the declared refusal."""
    cannot = backends.VARIANTS[item.callspec.params["backend"]].cannot
    needed = [mark.args[0] for mark in item.iter_markers("needs")]
    needed += ["writable_mounts"] * ("make_writable_box" in item.fixturenames)
    refusals = [cannot[feature] for feature in needed if feature in cannot]
    if not refusals:
        return (yield)
    with pytest.raises(refusals[0].error, match=refusals[0].message):
        yield
    return None


def pytest_collection_modifyitems(config, items):
    left_out = set()
    for item in items:
        variant = backends.VARIANTS.get(item.callspec.params.get("backend")) if hasattr(item, "callspec") else None
        if variant and variant.slowness > 1:
            item.add_marker(pytest.mark.timeout(float(config.getini("timeout")) * variant.slowness))
        if variant and variant.only and not any(part in item.nodeid for part in variant.only):
            left_out.add(item)
        if variant and any(part in item.nodeid for part in variant.without):
            left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]

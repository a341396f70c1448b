from scripted_guest import ScriptedBackend
from support.host import eventually

from stockade import Sandbox, runtime
from stockade.sandbox import pool


def test_a_sandbox_that_closes_brings_its_replacement_forward(monkeypatch):
    monkeypatch.setattr(pool, "_REFILL_DELAY", 600)
    backend = ScriptedBackend(spares=2)
    try:
        with Sandbox(backend=backend) as box:
            box.run_code("first")
            assert len(backend.guests) == 1
        assert eventually(lambda: len(backend.guests) == 3)
        with Sandbox(backend=backend) as box:
            assert box.run_code("second").stdout == "second"
        assert eventually(lambda: len(backend.guests) == 4)
        assert [guest.destroyed.is_set() for guest in backend.guests] == [True, True, False, False]
    finally:
        runtime.run_blocking(runtime.current().local(pool.Pool).release(backend))
    assert all(guest.destroyed.is_set() for guest in backend.guests)

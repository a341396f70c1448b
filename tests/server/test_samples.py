"""The history behind a sandbox's metrics and the console's meters."""

from types import SimpleNamespace

from stockade.server import hosted


async def test_a_client_that_asks_each_second_does_not_shorten_the_history(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(hosted, "time", SimpleNamespace(time=lambda: clock.now))

    async def usage():
        return SimpleNamespace(cpu_time=clock.now, memory=1, disk=2)

    watched = hosted.Samples(SimpleNamespace(glance_at_usage=usage, policy=SimpleNamespace(cpus=2)))
    for _ in range(600):
        clock.now += 1
        history = await watched.up_to_now()
    assert history == [(at, 0.5, 1, 2) for at in (*range(1, 600, 10), 600)]

from prometheus_client.parser import text_string_to_metric_families
from support.host import eventually


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}


def test_the_figures_follow_a_sandbox_and_name_nothing_private(served, create):
    with served.client() as client:
        before = scrape(client)
        box = create(metadata={"secret": "made-up-label"})
        client.get(f"/sandboxes/{box.sandbox_id}")
        client.request("MADEUP", "/made-up-path")
        during = scrape(client)
        box.kill()
        assert eventually(lambda: scrape(client)["stockade_sandboxes",] == during["stockade_sandboxes",] - 1)
        after = scrape(client)
    for series in (("stockade_sandboxes_created_total", "base"), ("stockade_sandbox_start_seconds_count", "base")):
        assert during[series] == before.get(series, 0) + 1
    assert during["stockade_memory_reserved_bytes",] - after["stockade_memory_reserved_bytes",] == 1 << 30
    assert after["stockade_sandboxes_ended_total", "closed"] >= 1
    assert any(each[:2] == ("stockade_http_requests_total", "GET") and "/sandboxes/{" in each[2] for each in after)
    assert not any(word in str(after) for word in (box.sandbox_id, "made-up", "MADEUP", "environment"))


def test_a_scraper_needs_a_key_which_need_not_be_able_to_start_anything(served):
    key = served.stockade("keys", "add", "scraper", "--max-sandboxes", "0").stdout.strip()
    with served.client(key) as client:
        assert client.post("/sandboxes", json={"templateID": "base"}).status_code == 429
        assert scrape(client)["stockade_refusals_total", "key_quota"] >= 1
        del client.headers["X-API-Key"]
        bearer = {"Authorization": f"Bearer {key}"}
        assert (client.get("/metrics").status_code, client.get("/metrics", headers=bearer).status_code) == (401, 200)
        assert served.stockade("keys", "revoke", "scraper").returncode == 0
        assert client.get("/metrics", headers=bearer).status_code == 401

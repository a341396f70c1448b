"""The crowd of `stockade bench` runs, and would notice an error. Nothing here depends on how fast anything is."""

import asyncio

import e2b_code_interpreter
import pytest

from stockade.bench import service
from stockade.bench.work import WrongOutput


def test_clients_with_keys_of_their_own_see_nothing_of_each_other(served):
    keys = [served.stockade("keys", "add", name).stdout.strip() for name in ("first", "second")]
    connections = [{**served.sdk, "api_key": key} for key in keys]
    assert len(asyncio.run(service._crowd(e2b_code_interpreter, connections, 0))) == 2


def test_another_sandbox_in_the_listing_or_a_failed_request_fails_the_row(served, create):
    create()
    with pytest.raises(WrongOutput, match="listed"):
        asyncio.run(service._round(e2b_code_interpreter, served.sdk))
    with served.client() as client:
        for box in client.get("/sandboxes").json():
            client.delete(f"/sandboxes/{box['sandboxID']}")
        client.get("/sandboxes/missing")
    with pytest.raises(WrongOutput, match='status="404"'):
        service._require_no_failed_request(served.sdk)

"""The gateway's unit tests. With `memory://` they need no Redis, and yet meet the real rules."""

import asyncio
import uuid

import gateway
import httpx
import pytest
from redis_semaphore_native import Client

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def client():
    """Each name after `memory://` is a server of its own."""
    return Client(f"memory://{uuid.uuid4()}")


def asking(client, model):
    """Gives a function that calls a gateway whose upstream is the function `model`."""
    upstream = httpx.AsyncClient(transport=httpx.MockTransport(model), base_url="http://model")
    transport = httpx.ASGITransport(gateway.create_app(client, upstream))
    http = httpx.AsyncClient(transport=transport, base_url="http://gateway")
    return lambda tenant, **query: http.post("/complete", params={"tenant": tenant, **query})


def spending(tokens):
    return lambda _request: httpx.Response(200, json={"tokens": tokens})


@pytest.mark.parametrize("spent", [30, 900])
async def test_the_true_cost_is_counted(client, spent):
    await asking(client, spending(spent))("acme", estimate=100)
    assert client.semaphore("{llm}:tokens").status().used == spent


async def test_a_spent_budget_says_when_to_come_back(client):
    ask = asking(client, spending(gateway.LIMITS["tokens_a_minute"]))
    await ask("acme")
    refused = await ask("bolt", wait=0)
    assert (refused.status_code, refused.json()["detail"]) == (429, "limit")
    assert 1 < int(refused.headers["Retry-After"]) <= 61


async def test_the_upstreams_429_pauses_every_tenant(client):
    answers = [httpx.Response(429, headers={"Retry-After": "600"})]
    ask = asking(client, lambda _request: answers.pop())
    for tenant in ("acme", "bolt"):
        refused = await ask(tenant, wait=0)
        assert (refused.status_code, refused.json()["detail"]) == (429, "paused")
        assert int(refused.headers["Retry-After"]) > 500


async def test_scarce_calls_are_shared_by_weight(client, monkeypatch):
    monkeypatch.setattr(gateway, "LONGEST_WAIT", 60)
    calls, may_answer = client.semaphore("{llm}:calls"), asyncio.Event()

    async def slow_model(request):
        await may_answer.wait()
        return spending(1)(request)

    calls.set_limit(0)
    ask = asking(client, slow_model)
    answers = asyncio.gather(*(ask(tenant) for tenant in ("acme", "bolt") * 4))
    async with asyncio.timeout(60):
        while (await calls.astatus()).waiters < 8:
            pass
    calls.set_limit(4)
    assert [calls.group(tenant).status().used for tenant in ("acme", "bolt")] == [3, 1]
    may_answer.set()
    assert {answer.status_code for answer in await answers} == {200}

import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support import models
from tests.support.fleet import PATIENCE_S, Fleet
from tests.support.gateway import KEY, gateway
from tests.support.played import Played


@pytest.fixture(scope="module")
def fleet(any_redis, tmp_path_factory):
    model = models.random_model(max_position_embeddings=2048)
    folder = models.save(model, tmp_path_factory.mktemp("served"))
    with Fleet(any_redis, folder, **{"target.served_model_name": "tiny", "drain_s": 0}) as fleet:
        fleet.folder = folder
        yield fleet.start()


@pytest.fixture(scope="module")
def url(any_redis, fleet):
    with gateway(any_redis, fleet.namespace, api_key=f"{KEY}\n") as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(url):
    headers = {"x-api-key": KEY}
    with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S, verify=False) as http:
        yield http


@pytest.fixture(scope="module")
def played(any_redis):
    """A fleet that is played by hand, behind a gateway with the keys of two tenants."""
    fleet = Played(any_redis, f"test-{uuid.uuid4().hex[:8]}")
    fleet.announce(ready=True)
    with (
        fleet.redis,
        ThreadPoolExecutor(2) as threads,
        gateway(any_redis, fleet.namespace, **{"gateway.api_keys": "ann=a,bob=b"}) as fleet.url,
        httpx.Client(base_url=fleet.url, headers={"x-api-key": "a"}, verify=False) as fleet.http,
    ):

        def play(path, body, events):
            """Gives the request that the body made, and the answer to these events."""
            answer = threads.submit(fleet.http.post, path, json=body)
            fleet.write((request := fleet.request())["id"], *events)
            return request, answer.result()

        fleet.threads = threads
        fleet.play = play
        yield fleet

import os
import socket
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import structlog
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is first imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from specfleet.local.children import Child, stop_children
from specfleet.local.private_redis import find_server
from tests.support import models, vocabularies
from tests.support.fleet import wait_until
from tests.support.interpreter import like_a_card

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

structlog.configure(
    processors=[structlog.processors.format_exc_info, structlog.processors.KeyValueRenderer()],
    logger_factory=structlog.stdlib.LoggerFactory(),
)

# Tiny models gain nothing from threads, and several run at once.
torch.set_num_threads(1)

for name in [name for name in os.environ if name.startswith(("SPECFLEET_", "OTEL_"))]:
    del os.environ[name]
# No test leaves packed weights in the user's cache, or finds what another has left.
os.environ["SPECFLEET_CACHE_GB"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def interpreter():
    if torch.cuda.is_available():
        pytest.skip("Triton compiles for this machine's GPU; `make test` hides it")
    if not find_spec("triton"):
        assert not os.environ.get("CI"), "CI must test the attention kernel"
        pytest.skip("Triton is not installed")
    with like_a_card():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    """One on which the tuned path runs."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    return request.param


@contextmanager
def private_redis(environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    child = Child("redis", ["specfleet.local.private_redis", str(port)], environment)
    try:
        wait_until(listens)
        yield f"redis://127.0.0.1:{port}"
    finally:
        stop_children([child])


@pytest.fixture(scope="session")
def fake_redis():
    with private_redis(os.environ | {"PATH": ""}) as url:
        yield url


@pytest.fixture(scope="session")
def real_redis():
    if not find_server():
        assert not os.environ.get("CI"), "CI must test on a real Redis"
        pytest.skip("no redis-server or valkey-server on PATH")
    with private_redis(os.environ) as url:
        yield url


@pytest.fixture(scope="session", params=["real_redis", "fake_redis"])
def redis_url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def any_redis(request):
    """For tests whose subject is not Redis."""
    return request.getfixturevalue("real_redis" if find_server() else "fake_redis")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return models.save(models.random_model(), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def useless(tmp_path_factory):
    return models.save(models.random_model(seed=1), tmp_path_factory.mktemp("useless"))


@pytest.fixture(scope="session")
def fair(tmp_path_factory):
    """The tiny model with noise: right often, and unsure often enough to branch."""
    model = models.random_model()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return models.save(model, tmp_path_factory.mktemp("fair"))


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """A model with another token map."""
    tokenizer = models.byte_level_tokenizer(["pack my box with five dozen liquor jugs"])
    return models.save(models.random_model(), tmp_path_factory.mktemp("stranger"), tokenizer)


@pytest.fixture(scope="session")
def permuted(tmp_path_factory):
    """The tiny model under other ids."""
    return vocabularies.save_permuted(models.random_model(), tmp_path_factory.mktemp("permuted"))


@pytest.fixture(scope="session")
def lossy(tmp_path_factory):
    """A model whose tokens cannot be translated."""
    tokenizer = vocabularies.lossy_tokenizer()
    return models.save(models.random_model(), tmp_path_factory.mktemp("lossy"), tokenizer)


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A model whose context is too long to fill before a test has interrupted it."""
    model = models.random_model(max_position_embeddings=100_000)
    return models.save(model, tmp_path_factory.mktemp("roomy"))

from contextlib import contextmanager

import pytest
import redis

from tests.compatibility import snapshot
from tests.compatibility.releases import MODEL, MODEL_NAME, NAMESPACE, recorded_releases
from tests.support.fleet import Fleet


@pytest.fixture(scope="session", params=recorded_releases(), ids=lambda release: release.commit)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def fleet_on(real_redis):
    """Makes a fleet, with no member yet, on the keys that a release left. One at a time."""

    @contextmanager
    def fleet_on(keys, model=MODEL):
        flags = {"namespace": NAMESPACE, "target.served_model_name": MODEL_NAME}
        with redis.Redis.from_url(real_redis, protocol=2) as raw:
            try:
                snapshot.restore(raw, NAMESPACE, keys)
                with Fleet(real_redis, str(model), **flags) as fleet:
                    fleet.namespace = NAMESPACE
                    yield fleet
            finally:
                for key in raw.keys(f"{NAMESPACE}:*"):
                    raw.delete(key)

    return fleet_on

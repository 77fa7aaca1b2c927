"""schemathesis against every route that takes a body."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import Phase, given, settings

from tests.support.gateway import KEY


@pytest.fixture(scope="module")
def api(url):
    return schemathesis.openapi.from_url(f"{url}/openapi.json")


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(api, path, mode):
    """Few whole bodies hold together, so each field also goes alone on a body that is served."""
    served = {"messages": [{"role": "user", "content": "?"}]} if "chat" in path else {"prompt": "?"}
    statuses = []

    @settings(max_examples=10, phases=[Phase.generate])
    @given(api[path]["POST"].as_strategy(generation_mode=mode))
    def call(case):
        bodies = [case.body]
        if isinstance(case.body, dict):
            bodies += [served | {name: value} for name, value in list(case.body.items())[-4:]]
            for body in bodies:  # short answers, from the served model
                body |= {"max_tokens": 2, "n": 1, "model": None}
                body.pop("max_completion_tokens", None)
        for case.body in bodies:
            response = case.call(headers={"Authorization": f"Bearer {KEY}"})
            assert response.status_code < 500, response.text
            statuses.append(response.status_code)

    call()
    wanted = 200 if mode is schemathesis.GenerationMode.POSITIVE else 400
    assert statuses.count(wanted) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
@pytest.mark.parametrize(
    "path",
    ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"],
)
def test_schemathesis_finds_no_server_error_and_mostly_valid_bodies(api, path, mode):
    statuses = Counter()
    is_valid = mode is schemathesis.GenerationMode.POSITIVE

    @settings(max_examples=60, phases=[Phase.generate])
    @given(api[path]["POST"].as_strategy(generation_mode=mode))
    def call(case):
        if isinstance(body := case.body, dict):
            # The schema cannot know the model's name and vocabulary, or which ids are stored.
            body.pop("model", None)
            if body.pop("previous_response_id", None) is not None:
                body.setdefault("input", "?")
            if is_valid and "tokens" in body:
                body["tokens"] = [token % 256 for token in body["tokens"]]
            if name := {"/v1/responses": "max_output_tokens", "/v1/messages": "max_tokens"}.get(
                path
            ):
                body[name] = 2
        response = case.call(headers={"Authorization": f"Bearer {KEY}"})
        assert response.status_code < 500, response.text
        statuses[response.status_code] += 1

    call()
    assert statuses[200 if is_valid else 400] > statuses.total() / 2, statuses

"""The playground in Chromium, before a real fleet and before one that is played by hand."""

import json
import re
import time
import uuid
from collections import Counter
from contextlib import ExitStack

import httpx
import jsonschema
import pytest
from playwright.sync_api import expect

from tests.support.fleet import Fleet, wait_until
from tests.support.gateway import gateway
from tests.support.played import START, Played, error, events_of

pytestmark = pytest.mark.slow

WORD = {"type": "string", "pattern": "^[a-z]{12}$"}
# A browser would put the key "7" first.
SCHEMA = {"type": "object", "properties": {"the quick": WORD, "7": WORD}}
SCHEMA |= {"required": ["the quick", "7"], "additionalProperties": False}
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script></div>&lt; **a**'
PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def real(any_redis, tiny):
    flags = {"target.served_model_name": "tiny", "orchestrator.draft_timeout_s": 60}
    with (
        Fleet(any_redis, tiny, **flags, **{"target.tree_rows": 8}) as fleet,
        gateway(any_redis, fleet.namespace) as fleet.url,
    ):
        yield fleet.start(tiny)


@pytest.fixture
def stage(any_redis):
    """Starts a gateway before a played fleet for each model, and gives its URL and those."""

    def stage(*models, **flags):
        fleets = [Played(any_redis, f"test-{uuid.uuid4().hex[:8]}") for _ in models]
        for fleet, model in zip(fleets, models, strict=True):
            stack.enter_context(fleet.redis)
            fleet.announce(True, model)
        flags["gateway.namespaces"] = ",".join(fleet.namespace for fleet in fleets)
        return stack.enter_context(gateway(any_redis, "unused", **flags)), *fleets

    with ExitStack() as stack:
        yield stage


@pytest.fixture
def visit(new_page):
    def visit(url, **options):
        page = new_page(**options)
        page.goto(url)
        expect(page.locator("#model option").first).to_be_attached()
        return page

    return visit


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def ended(page, number=0):
    answer = page.locator(".answer").nth(number)
    expect(answer.locator(".note")).to_contain_text("seed")
    return answer


def tokens(box):
    read = "spans => spans.map(span => [span.dataset.source, span.textContent])"
    return list(map(tuple, box.locator("[data-source]").evaluate_all(read)))


def piece(text, *origins, field="text"):
    """A played event's fields. Each origin is a source, a length and a pass."""
    rows = [{"source": source, f"{field}_length": n, "pass": at} for source, n, at in origins]
    return {field: text, "origins": json.dumps(rows), "token_ids": json.dumps([1] * len(rows))}


def test_the_page_needs_no_key_and_its_policy_allows_only_itself(stage):
    url, _ = stage("m", api_key="secret")
    response = httpx.get(url, verify=False)
    rules = response.headers["content-security-policy"].split("; ")
    policy = dict(rule.split(" ", 1) for rule in rules)
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    assert policy["connect-src"] == "'self'"
    for kind in ("script-src", "style-src"):
        assert re.fullmatch(r"'sha256-[\w+/]+='", policy[kind])


def test_a_schemas_answer_has_the_fleets_counts_and_is_the_same_without_speculation(real, visit):
    page = visit(real.url)
    page.get_by_label("JSON schema").fill(json.dumps(SCHEMA))
    page.get_by_label("Temperature").fill("0.9")
    page.get_by_label("Seed").fill("5")
    with page.expect_response("**/v1/chat/completions") as response:
        say(page, "red")
    result = real.result(response.value.headers["x-request-id"])
    answer, stats = ended(page), result["stats"]
    text = answer.locator(".text").text_content()
    jsonschema.validate(json.loads(text), SCHEMA)
    assert (text, list(json.loads(text))) == (result["text"], ["the quick", "7"])
    assert result.events[0]["seed"] == "5"
    counts = Counter(stats["accepted_by"], grammar=stats["forced_tokens"])
    counts["target"] = (num_tokens := len(result["token_ids"])) - counts.total()
    counts["drafter"] = counts.pop("model")
    assert min(counts["drafter"], counts["grammar"]) > 0
    shown = map(str.split, answer.locator(".counts li").all_text_contents())
    assert {name: int(count) for name, count in shown} == +counts
    per_pass = float(answer.locator(".per-pass b").text_content())
    assert per_pass == pytest.approx(num_tokens / stats["target_passes"], abs=0.051)

    page.get_by_role("switch").uncheck()
    page.get_by_role("button", name="Ask again").click()
    plain = ended(page, 1)
    assert plain.locator(".text").text_content() == text
    assert {source for source, _ in tokens(plain)} == {"target"}
    assert plain.locator(".per-pass b").text_content() == "1.0"
    assert plain.locator(".note").text_content().startswith("The same answer")


@pytest.mark.parametrize(
    ("label", "value", "cause"),
    [
        ("JSON schema", '{"type": "objct"}', "JSON schema: .*did you mean 'object'"),
        ("JSON schema", "{", "JSON schema: should be a JSON schema"),
        ("Max tokens", "999999", "context"),
        ("Temperature", "7", "Temperature: .*2"),
    ],
)
def test_a_refusal_names_its_cause_and_gives_the_message_back(real, visit, label, value, cause):
    page = visit(real.url)
    page.get_by_label(label).fill(value)
    say(page, "red")
    expect(page.get_by_role("alert")).to_contain_text(re.compile(cause))
    expect(page.get_by_label(label)).to_have_attribute("aria-invalid", "true")
    assert page.get_by_label("Message").input_value() == "red"
    assert page.locator(".turn").count() == 0
    page.get_by_label(label).fill("")
    page.get_by_label("Max tokens").fill("2")
    page.get_by_role("button", name="Send").click()
    ended(page)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_tokens_show_as_they_come_and_held_back_text_gets_its_own_source(stage, visit):
    url, fleet = stage("m")
    say(page := visit(url), "?")
    request_id = fleet.request()["id"]
    start, *pieces, done = events_of(
        piece("hm", ("head", 2, 1), field="reasoning"),
        piece("🌶a", ("model", 1, 2), ("lookup", 3, 2), ("target", 1, 2)),
        piece("bcd歪", ("memory", 0, 3), ("prediction", 1, 3), ("grammar", 4, 3)),
    )
    fleet.write(request_id, start, *pieces[:2])
    text = page.locator(".text")
    expect(text).to_have_text("🌶a")
    assert tokens(text) == [("model", "🌶"), ("lookup", "a")]
    assert tokens(page.locator(".reasoning")) == [("head", "hm")]
    time.sleep(0.02)  # a rate needs some time to have passed
    fleet.write(request_id, pieces[2], done)
    answer = ended(page)
    assert tokens(text)[1:] == [("lookup", "abc"), ("target", "d"), ("prediction", "歪")]
    assert answer.locator(".per-pass b").text_content() == "2.3"
    expect(answer.locator(".rate")).to_be_visible()


def test_the_rate_counts_from_the_first_pass_and_is_compared(stage, visit):
    url, fleet = stage("m")
    page = visit(url)
    page.evaluate("() => { performance.now = () => window.clock; }")

    def answer_in(step_ms, number):
        request_id = fleet.request()["id"]
        sources = [("grammar", 1, 0), ("target", 1, 1), ("target", 1, 2), ("target", 1, 3)]
        start, *pieces, done = events_of(*(piece("a", origin) for origin in sources))
        fleet.write(request_id, start)
        for step, event in enumerate(pieces):
            page.evaluate("ms => { window.clock = ms; }", step and 9000 + step * step_ms)
            fleet.write(request_id, event)
            expect(page.locator(".text").nth(number)).to_have_text("a" * (step + 1))
        fleet.write(request_id, done)
        return ended(page, number)

    say(page, "?")
    assert answer_in(40, 0).locator(".rate").text_content() == "25.0 tokens/s"
    page.get_by_role("button", name="Compare without speculation").click()
    assert "The same answer, 2.5× slower." in answer_in(100, 1).text_content()  # noqa: RUF001


def test_by_keyboard_alone_an_answer_is_stopped_and_the_chat_goes_on(stage, visit):
    url, fleet = stage("m")
    page = visit(url)
    expect(page.get_by_label("Message")).to_be_focused()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    first = fleet.request()
    fleet.write(first["id"], *events_of(piece("so far", ("target", 6, 1)))[:-1])
    expect(page.locator(".text")).to_have_text("so far")
    page.keyboard.press("Escape")
    assert "stopped" in ended(page).locator(".note").text_content()
    wait_until(lambda: first["id"] in fleet.cancelled())
    for key in ("c", "Tab", "Space", "Tab", "Enter"):
        page.keyboard.press(key)
    second = fleet.request()
    assert [message["content"] for message in second["messages"]] == ["a\nb", "so far", "c"]
    assert (second["speculation"], second["store"]) == ("off", False)
    assert first["seed"] == second["seed"] == int(page.get_by_label("Seed").input_value())
    assert first["cache_salt"] == second["cache_salt"]  # which gives them one memory
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    page.keyboard.press("Enter")
    wait_until(lambda: second["id"] in fleet.cancelled())
    expect(page.get_by_label("Message")).to_have_value("c")


def test_markup_stays_text_wherever_it_comes_from(stage, visit):
    url, fleet = stage(MARKUP)
    say(page := visit(url), MARKUP)
    # An earlier release gives text with no origins.
    parts = {"reasoning": MARKUP}, piece(MARKUP, ("model", len(MARKUP), 1)), {"text": MARKUP}
    failure = error("internal") | {"message": MARKUP}
    fleet.write(fleet.request()["id"], *events_of(*parts)[:-1], failure)
    ended(page)
    page.get_by_role("button", name="Ask again").click()
    fleet.write(fleet.request()["id"], failure)
    expect(page.get_by_role("alert")).to_have_text(MARKUP)
    for selector in ("#model", ".question", ".reasoning", ".failure"):
        assert page.locator(selector).text_content() == MARKUP
    assert page.locator(".text").text_content() == 2 * MARKUP
    assert (page.locator("img, script").count(), page.title()) == (1, "specfleet playground")


def test_it_asks_for_the_key_until_it_is_right_and_keeps_it_for_the_tab(stage, new_page):
    url, fleet = stage("m", **{"gateway.api_keys": "ann=clé"})
    page = new_page()
    page.goto(url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    page.keyboard.type(" clé \n")
    expect(page.get_by_label("Message")).to_be_focused()
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("m")
    say(page, "?")
    assert fleet.request()["tenant"] == "ann"
    assert page.evaluate("[localStorage.length, document.cookie, location.search]") == [0, "", ""]


@pytest.mark.parametrize("path", ["/team/llm", "/team/llm/?a=b"])
def test_behind_a_prefix_it_chooses_among_models(stage, new_page, path):
    url, _, fleet = stage("small", "large")

    def proxy(route):
        _, prefix, rest = route.request.url.partition("/team/llm")
        return route.continue_(url=url + rest) if prefix else route.abort()

    page = new_page()
    page.route("**/*", proxy)
    page.goto(url + path)
    page.get_by_label("Model").select_option("large")
    say(page, "?")
    # The proxy runs only while Playwright is waited on.
    wait_until(lambda: page.title() and fleet.redis.exists(f"{fleet.namespace}:requests"))
    fleet.write(fleet.request()["id"], *events_of({"text": "said"}))
    assert ended(page).locator(".text").text_content() == "said"


def test_it_waits_for_a_fleet_that_is_not_up_and_a_new_chat_ends_the_old(stage, new_page):
    url, fleet = stage("m")
    fleet.redis.delete(f"{fleet.namespace}:fleet")
    page = new_page()
    page.goto(url)
    expect(page.get_by_role("alert")).to_have_text("no orchestrator is running")
    fleet.announce(True)
    expect(page.get_by_role("alert")).to_have_count(0)
    say(page, "old")
    fleet.write(old := fleet.request()["id"], START)
    page.get_by_role("button", name="New chat").click()
    wait_until(lambda: old in fleet.cancelled())
    say(page, "new")
    assert fleet.request()["messages"] == [{"role": "user", "content": "new"}]


def test_on_a_phone_nothing_leaves_the_screen(stage, visit):
    url, fleet = stage("a-publisher/" + "long-name-" * 9)
    say(page := visit(url, **PHONE), "x" * 300)
    fleet.write(fleet.request()["id"], *events_of(piece("y" * 900, ("model", 900, 1))))
    ended(page)
    for part in (page.get_by_role("button", name="Ask again"), page.locator(".per-pass")):
        expect(part).to_be_in_viewport()
    page.get_by_role("button", name="Settings").tap()
    page.get_by_label("Seed").fill("0.5")
    say(page, "many lines\n" * 30)
    for part in (page.get_by_role("alert"), page.get_by_label("Seed"), page.locator("#send")):
        expect(part).to_be_in_viewport(ratio=0.9)
    for selector in ("html", "#log", "#settings"):
        assert page.locator(selector).evaluate("box => box.scrollWidth") <= 320


def luminance(colour):
    """As WCAG 2 defines it."""
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return sum(map(float.__mul__, linear, (0.2126, 0.7152, 0.0722)))


def test_each_source_has_its_own_line_and_can_be_read_in_light_and_dark(stage, visit):
    url, _ = stage("m")
    page = visit(url)
    read = """terms => terms.map(term => getComputedStyle(term)).map(style => [
        style.textDecorationLine + style.textDecorationStyle, style.color, style.backgroundColor
    ])"""
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        lines, inks, washes = zip(*page.locator("#legend dt").evaluate_all(read), strict=True)
        assert len(set(lines)) == len(set(washes)) == 7
        for ink, wash in zip(map(luminance, inks), map(luminance, washes), strict=True):
            darker, lighter = (ink, wash) if scheme == "light" else (wash, ink)
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5

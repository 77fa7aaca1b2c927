"""Takes docs/playground.png: one answer of a running fleet, with speculation and without.

specfleet up
python -m benchmarks.playground_picture --port 8000
"""

import argparse
from pathlib import Path

from playwright.sync_api import Page

from benchmarks.browser import chromium

_QUESTION = "Write a Python function that checks whether a number is prime. Give only the code."
_WIDTH = 940
_HEIGHT = 360  # it grows to fit the answers
_POLL_MS = 500
_HAS_ENDED = "() => document.getElementById('stop').hidden"


def take_picture(page: Page, url: str, question: str) -> bytes:
    page.goto(url)
    page.locator("#model option").first.wait_for(state="attached")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Seed").fill("1")
    page.get_by_label("Max tokens").fill("200")
    page.get_by_role("button", name="Settings").dispatch_event("click")
    page.get_by_label("Message").fill(question)
    # Drawing without a GPU would take cores from the fleet.
    page.evaluate("document.body.style.visibility = 'hidden'")
    for button in ("#send", "#compare"):
        page.locator(button).dispatch_event("click")
        while not page.evaluate(_HAS_ENDED):
            page.wait_for_timeout(_POLL_MS)
        if problem := page.locator("#problem").text_content():
            raise SystemExit(problem)
    page.evaluate("document.body.style.visibility = ''")
    for answer in page.locator(".answer").all():
        print(answer.locator(".figures").inner_text().replace("\n", ", "), end="; ")
        print(answer.locator(".note").inner_text())
    overflow = page.locator("#log").evaluate("log => log.scrollHeight - log.clientHeight")
    page.set_viewport_size({"width": _WIDTH, "height": _HEIGHT + overflow})
    return page.screenshot()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="of the gateway, on 127.0.0.1")
    parser.add_argument("--question", default=_QUESTION)
    parser.add_argument("--output", type=Path, default=Path("docs/playground.png"))
    options = parser.parse_args()
    with chromium() as browser:
        page = browser.new_page(
            viewport={"width": _WIDTH, "height": _HEIGHT}, device_scale_factor=2
        )
        picture = take_picture(page, f"http://127.0.0.1:{options.port}/", options.question)
    options.output.write_bytes(picture)


if __name__ == "__main__":
    main()

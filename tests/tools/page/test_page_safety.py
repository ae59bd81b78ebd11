"""The token, and message content that tries to be more than text."""

import re
import secrets

from playwright.sync_api import expect
from stage import ORDERS, deliver, kill, work

pytest_plugins = ["browsing"]

HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(2)>\x1b[2J\x9b\u202e&#'
SHOWN = r'"><script>alert(1)</script><img src=x onerror=alert(2)>\u001b[2J\u009b\u202e&#'
ACTING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e]")
CONFIG = (
    '[inbox.orders]\nqueue = "{q}"\ntenant = "header:tenant"\nordering_key = "header:key"\n'
    'declare = { type = "classic" }'
)


def test_the_token_is_asked_for_and_kept_for_the_tab(world, visit):
    token = secrets.token_hex(16)
    sidecar = world.start(ORDERS, admin=f'token = "{token}"')
    kill(world, {"A": "no such bin"})
    visit.expected.append("status of 401")
    page = visit.open(sidecar)
    field = page.get_by_label("Token", exact=True)
    expect(field).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("dialog")).to_contain_text("That token was refused.")
    expect(page.get_by_role("main")).not_to_contain_text("orders")
    field.fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="no such bin")).to_be_visible()

    page.reload()
    visit.press("Pause")
    visit.expect_result("Paused inbox orders")
    assert token not in str([page.context.storage_state(), page.url, visit.requests])


def test_markup_and_escapes_stay_text_in_every_view(world, visit):
    sidecar = world.start(CONFIG)
    headers = {"tenant": f"tenant{HOSTILE}", "key": f"key{HOSTILE}", f"name{HOSTILE}": f"value{HOSTILE}"}
    messages = [(f"id{HOSTILE}", f"body{HOSTILE}"), (f"id{HOSTILE}", f"{HOSTILE}other"), ("next", "")]
    deliver(world, messages, headers=headers, type=f"type{HOSTILE}")
    work(world, "reject", f"error{HOSTILE}")
    page = visit.open(sidecar)

    def expect_text(*parts):
        for part in parts:
            expect(page.locator("body")).to_contain_text(part)
        assert page.locator("script, img").count() == 2, "only the page's own script and icon"
        assert not ACTING.findall(page.content())

    expect_text('error"><script>alert(#)</script>')
    page.get_by_role("link", name="<script>").click()
    expect_text(f"error{SHOWN}", f"id{SHOWN}", f"tenant{SHOWN}", f"key{SHOWN}")
    page.get_by_role("link", name="<script>").click()
    in_json = SHOWN.replace('"', '\\"')
    expect_text(f"body{SHOWN}", f"type{SHOWN}", f"error{SHOWN}", f'"name{in_json}": "value{in_json}"')
    page.get_by_role("link", name="All with this id").click()
    expect_text(f"{SHOWN}other")
    visit.search("next")
    expect_text(f"It is behind id{SHOWN}")
    page.get_by_role("link", name="<script>").click()
    expect(page.get_by_role("article", name="dead")).to_be_visible()
    page.get_by_label("Your name").fill("<img src=x>")
    visit.press("Discard")
    expect_text(f"id{SHOWN}, in inbox orders", "Recorded as <img src=x>")
    visit.answer("Discard 1 message?", "Discard")
    visit.expect_result("Discarded 1 message.")
    page.get_by_role("link", name="Actions").click()
    expect_text("The latest 50", f"id{SHOWN}", "<img src=x> on the page")


def test_long_content_does_not_widen_the_page(world, visit):
    sidecar = world.start(CONFIG)
    long = "W" * 250
    bodies = [f'{{"{long}":"{long * 40}"}}', f'{{"{long}":1}}', "[" * 5000 + "]" * 5000]
    deliver(world, [(long, body) for body in bodies], headers={"tenant": long, "key": long})
    work(world, "reject", long * 30)
    routes = ["", "problems", "list?state=dead&name=orders", f"message?message_id={long}"]
    for route in routes:
        visit.page.goto("about:blank")
        page = visit.open(sidecar, route)
        expect(page.get_by_role("main")).to_contain_text("W" * 80)
        for width in [1280, 1030, 360]:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (route, width)


def test_a_payload_full_of_escapes_or_differences_makes_few_elements(world, visit):
    sidecar = world.start(CONFIG)
    bodies = [str([1] * 5000), str([2] * 5000), "a\x1b" * 5000]
    deliver(world, [("A", bodies[0]), ("A", bodies[1]), ("B", bodies[2])], headers={"tenant": "acme", "key": "k"})
    page = visit.open(sidecar)
    for message_id, text in [("A", "Of 5,000 differences, 50 are marked."), ("B", r"a\u001b" * 5000)]:
        visit.search(message_id)
        expect(page.get_by_role("main")).to_contain_text(text)
        assert page.locator("*").count() < 1000

"""Finding a message and putting it right."""

import pytest
from playwright.sync_api import expect
from stage import ORDERS, deliver, kill, states, work
from world import until

pytest_plugins = ["browsing"]


@pytest.mark.parametrize("engine", ["postgres", "mariadb", "sqlite"])
def test_a_dead_message_is_found_retried_and_handled_and_its_key_goes_on(world, visit):
    sidecar = world.start(ORDERS)
    deliver(world, [("EVT-47", {"sku": "A"}), ("EVT-48", {"sku": "A"})])
    work(world, "reject", "KeyError: warehouse\n  in reserve()")
    page = visit.open(sidecar)
    box = page.get_by_role("region", name="inbox orders")
    expect(box).to_contain_text("1 key held")
    expect(box).to_contain_text("1 dead")

    page.get_by_label("Your name").fill("on call")
    visit.search("EVT-48 ")
    page.get_by_role("article", name="held in inbox orders").get_by_role("link", name="EVT-47").click()
    expect(page.get_by_role("group", name="Error")).to_have_text("KeyError: warehouse\n  in reserve()")
    expect(page.get_by_role("table", name="Failed attempts")).to_contain_text("rejected")
    visit.press("Retry")
    visit.expect_result("Retried 1 message.")

    assert work(world) == "EVT-47"
    expect(page.get_by_role("article", name="done in inbox orders")).to_be_visible()
    expect(page.get_by_role("table", name="Operator actions")).to_contain_text("on call on the page")
    page.go_back()
    expect(page.get_by_role("article", name="ready in inbox orders")).to_contain_text("EVT-48")
    assert work(world) == "EVT-48"
    visit.search("EVT-49")
    expect(page.get_by_role("main")).to_contain_text("Not found")


def test_a_group_is_paged_through_and_retried_after_a_question(world, visit):
    sidecar = world.start(ORDERS)
    kill(world, {f"T-{n}": f"timeout after {n} ms" for n in range(100, 153)} | {"OTHER": "\nno such bin"})
    page = visit.open(sidecar, "problems")
    page.get_by_role("link", name="timeout after ### ms").click()
    links = page.get_by_role("table", name="Messages").get_by_role("link")
    expect(links).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(links).to_have_text(["T-150", "T-151", "T-152"])

    visit.press("Retry all")
    visit.answer("Retry 53 messages?", "Cancel")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert set(states(world).values()) == {"dead"}
    visit.press("Retry all")
    visit.answer("Retry 53 messages?", "Retry")
    visit.expect_result("Retried 53 messages.")
    assert [message_id for message_id, state in states(world).items() if state == "dead"] == ["OTHER"]


def test_a_discard_asks_first_and_never_takes_more_than_was_agreed(world, visit):
    sidecar = world.start(ORDERS)
    kill(world, {"A": "\nblank", "B": "\nblank", "KEPT": "other"})
    page = visit.open(sidecar, "message?message_id=A")
    visit.press("Discard")
    expect(page.get_by_role("dialog")).to_contain_text("cannot be undone")
    assert states(world)["A"] == "dead"
    visit.answer("Discard 1 message?", "Discard")
    expect(page.get_by_role("article", name="discarded in inbox orders")).to_be_visible()

    visit.open(sidecar, "problems")
    page.get_by_role("link", name="(an empty first line)").click()
    expect(page.get_by_role("table", name="Messages").get_by_role("link")).to_have_text(["B"])
    visit.press("Discard all: (an empty first line)")
    expect(page.get_by_role("dialog", name="Discard 1 message?")).to_be_visible()
    kill(world, {"LATE": "\nblank"})
    visit.expected.append("status of 409")
    visit.answer("Discard 1 message?", "Discard")
    visit.expect_result("2 messages match now, not 1")
    visit.press("Discard all: (an empty first line)")
    visit.answer("Discard 2 messages?", "Discard")
    visit.expect_result("Discarded 2 messages.")
    assert states(world) == {"A": "discarded", "B": "discarded", "LATE": "discarded", "KEPT": "dead"}


def test_a_conflict_is_marked_beside_its_original_and_enters_only_as_new(world, visit):
    sidecar = world.start(ORDERS)
    # As doubles, these two are equal.
    was, now = "123456789012345678901234567890", "123456789012345678901234567891"
    deliver(world, [("EVT-47", f'{{"sku":"A","lines":[1,{{"a/b":{was}}}],"none":[]}}')])
    work(world)
    conflict = f'{{"sku":"A","lines":[1,{{"a/b":{now}}}],"none":[],"rush":true}}'
    deliver(world, [("EVT-47", conflict)], headers={"sequence": 2**63 - 1})
    page = visit.open(sidecar, "message?message_id=EVT-47")
    story = page.get_by_role("article", name="quarantined")
    expect(story.get_by_label("Original payload", exact=True).locator("mark")).to_have_text([f'"a/b": {was}'])
    marks = story.get_by_label("Conflicting payload", exact=True).locator("mark")
    expect(marks).to_have_text([f'"a/b": {now}', '"rush": true'])
    cells = story.get_by_role("table", name="Differences").get_by_role("cell")
    expect(cells).to_have_text(["/lines/1/a~1b", was, now, "/rush", "absent", "true"])
    expect(story.get_by_label("Conflicting payload, as it is")).to_have_text(conflict)
    expect(story.get_by_label("Headers")).to_contain_text(str(2**63 - 1))

    visit.press("Admit as new")
    expect(page.get_by_role("dialog")).to_contain_text("its effect applies as well as the original's")
    visit.answer("Admit 1 message?", "Admit")
    visit.expect_result("Admitted 1 message.")
    assert work(world) == "EVT-47"


def test_what_a_retry_leaves_is_reported_with_its_cause(world, visit):
    sidecar = world.start('[inbox.orders]\nqueue = "{q}"\ndeclare = { type = "classic" }')
    deliver(world, [("TEXT", "ship 3 boxes"), ("TEXT", "ship 40 boxes"), (None, b"\xff\x00")])
    page = visit.open(sidecar, "list?state=quarantine&name=orders")
    visit.press("Retry all")
    visit.answer("Retry 2 messages?", "Retry")
    visit.expect_result("Left 1 message: quarantined again: missing_identity")
    visit.expect_result("Left 1 message: a conflict")
    page.get_by_role("link", name="(no id)").click()
    expect(page.get_by_label("Payload")).to_have_text("/wA=")
    page.go_back()
    page.get_by_role("link", name="TEXT").click()
    expect(page.locator("mark")).to_have_text(["3", "40"])


def test_a_dead_outbox_message_is_published_after_a_retry(world, visit):
    sidecar = world.start('[outbox.events]\nrouting_key = "{q}"\nretry = { max_attempts = 1 }')
    world.value("select postbox.send('events', '{}', message_id => 'OUT-1')")
    page = visit.open(sidecar)
    page.get_by_role("link", name="1 dead").click()
    page.get_by_role("link", name="OUT-1").click()
    world.channel.queue_declare(world.name, durable=True)
    visit.press("Retry")
    assert until("it is published", lambda: world.channel.basic_get(world.name)[1]).message_id == "OUT-1"
    expect(page.get_by_role("main")).to_contain_text("has been published")


@pytest.mark.parametrize("side", ["inbox", "outbox"])
def test_pause_and_resume_change_one_side_of_a_name(world, visit, side):
    page = visit.open(world.start(f"{ORDERS}[outbox.orders]"))
    paused = "select string_agg(side, ' ') from postbox.status where paused"
    visit.press(f"Pause {side} orders")
    expect(page.get_by_role("region", name=f"{side} orders")).to_contain_text("until it is resumed")
    assert world.value(paused) == side
    visit.press(f"Resume {side} orders")
    visit.expect_result(f"Resumed {side} orders")
    assert world.value(paused) is None
    page.get_by_role("link", name="Actions").click()
    expect(page.locator("td[data-label=Action]")).to_have_text(["resume", "pause"])


def test_the_keyboard_alone_is_enough(world, visit):
    sidecar = world.start(ORDERS)
    kill(world, {"A": "no such bin", "B": "timeout"})
    page = visit.open(sidecar)

    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("element => element === document.activeElement"):
                break
        expect(target).to_be_focused()
        expect(target).to_have_css("outline-style", "solid")

    tab_to(page.get_by_role("link", name="no such bin"))
    page.keyboard.press("Enter")
    discard = page.get_by_role("button", name="Discard all: no such bin")
    expect(page.get_by_role("heading", name="Dead in inbox orders")).to_be_visible()
    tab_to(discard)
    # Escape, and Enter on the button that starts with the focus, both cancel.
    for key in ["Escape", "Enter"]:
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Cancel")).to_be_focused()
        page.keyboard.press(key)
        expect(discard).to_be_focused()
    assert states(world)["A"] == "dead"
    page.keyboard.press("Enter")
    tab_to(page.get_by_role("dialog").get_by_role("button", name="Discard"))
    page.keyboard.press("Enter")
    expect(page.get_by_text("No messages here")).to_be_visible()
    expect(page.get_by_role("main")).to_be_focused()

    page.keyboard.type("/B\n")
    tab_to(page.get_by_role("button", name="Retry: B"))
    page.keyboard.press("Space")
    visit.expect_result("Retried 1 message.")
    assert states(world) == {"A": "discarded", "B": "ready"}

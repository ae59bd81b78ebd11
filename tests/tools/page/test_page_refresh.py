"""The page as time passes. Its clock is the test's, so nothing here waits out a poll."""

import os

import psycopg
from playwright.sync_api import expect
from stage import ORDERS, deliver, kill, work
from world import until

pytest_plugins = ["browsing"]


def open_with_stopped_clock(visit, sidecar):
    visit.page.clock.install(time=0)
    visit.page.clock.pause_at(60)
    page = visit.open(sidecar)
    expect(page.get_by_role("region", name="inbox orders")).to_be_visible()
    return page


def test_the_overview_charts_the_rate_and_says_why_an_inbox_is_behind(world, visit):
    sidecar = world.start(f"{ORDERS}max_pending = 5")
    deliver(world, [(f"M-{n}", {"sku": n}) for n in range(4)])
    page = open_with_stopped_clock(visit, sidecar)
    box = page.get_by_role("region", name="inbox orders")
    expect(page.get_by_text("Nothing is dead or quarantined")).to_be_visible()
    for _ in range(3):
        work(world)
    page.clock.run_for(2000)
    expect(box.locator(".value").first).to_have_text("1.5/s")
    expect(box.get_by_role("img", name="Backlog: at most 4 in the last 2s")).to_be_visible()

    deliver(world, [(f"N-{n}", {"sku": f"N-{n}"}) for n in range(4)])
    page.clock.run_for(2000)
    expect(box).to_contain_text("At max_pending")


def test_an_overdue_backlog_is_explained_by_where_it_is_heading(world, visit):
    sidecar = world.start(ORDERS)
    deliver(world, [(f"M-{n}", {"sku": n}) for n in range(4)])
    world.db.execute("update postbox.unfinished set due_at = due_at - interval '1 hour'")
    page = open_with_stopped_clock(visit, sidecar)
    box = page.get_by_role("region", name="inbox orders")
    page.clock.run_for(2000)
    expect(box).to_contain_text("none is being completed: check the workers")
    work(world)
    page.clock.run_for(2000)
    expect(box).to_contain_text("Catching up: about 12s to go.")
    deliver(world, [("N-1", {"sku": "N-1"})])
    page.clock.run_for(2000)
    expect(box).to_contain_text("it is not catching up")


def test_a_refresh_keeps_focus_and_selection_when_rows_change_places(world, visit):
    sidecar = world.start(ORDERS)
    kill(world, {"A": "alpha", "B": "beta"})
    page = open_with_stopped_clock(visit, sidecar)
    button = page.get_by_role("button", name="Retry all: beta")
    button.focus()
    page.get_by_role("link", name="beta").evaluate("link => getSelection().selectAllChildren(link)")
    kill(world, {"C": "beta"})
    page.clock.run_for(2000)
    expect(page.get_by_role("table").get_by_role("link")).to_have_text(["beta", "alpha"])
    expect(button).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "beta"


def test_polls_never_overlap_slow_down_and_stop_in_a_hidden_tab(world, visit):
    page = open_with_stopped_clock(visit, world.start(ORDERS))
    # Counted in the page, where a call is seen as soon as its timer has fired.
    page.evaluate("""() => {
        const real = fetch;
        window.polls = [];
        window.fetch = (...call) => new Promise((resolve) => polls.push(() => resolve(real(...call))));
    }""")

    def polls_after(milliseconds):
        page.clock.run_for(milliseconds)
        return page.evaluate("polls.length")

    def answer(pending):
        deliver(world, [(f"M-{pending}", {"sku": pending})])
        page.evaluate("polls.at(-1)()")
        expect(page.get_by_role("link", name=f"{pending} pending")).to_be_visible()

    def set_hidden(hidden):
        page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    assert [polls_after(1900), polls_after(100), polls_after(4000)] == [0, 1, 1]
    answer(1)
    assert [polls_after(19_000), polls_after(1000)] == [1, 2]
    answer(2)
    set_hidden(True)
    assert polls_after(60_000) == 2
    set_hidden(False)
    assert polls_after(0) == 3


def test_an_outage_is_shown_over_the_last_answer_and_passes(world, visit):
    sidecar = world.start(ORDERS)
    page = open_with_stopped_clock(visit, sidecar)
    visit.expected += ["status of 503", "net::ERR_"]
    alert = page.get_by_role("alert")

    def poll_until(what, condition):
        until(what, lambda: page.clock.run_for(2000) or condition(alert.text_content()))

    with psycopg.connect(os.environ["POSTBOX_TEST_DATABASE_URL"], autocommit=True) as server:
        server.execute(f"alter database {world.name} allow_connections false")
        server.execute("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", [world.name])
        poll_until(
            "the outage is shown",
            lambda text: "The database is unavailable" in text and "What is below is from" in text,
        )
        expect(page.get_by_role("region", name="inbox orders")).to_be_visible()
        server.execute(f"alter database {world.name} allow_connections true")
    poll_until("the page has recovered", lambda text: text == "")
    sidecar.process.kill()
    poll_until("the sidecar is missed", lambda text: "The sidecar does not answer." in text)

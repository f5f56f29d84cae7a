"""Reading and zooming the charts, by mouse, keyboard and touch."""

import itertools
import json
from datetime import datetime

import pytest

pytest_plugins = ["browsing"]

DESK = {"viewport": {"width": 1100, "height": 3200}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def times(page):
    settle(page)
    return set(page.locator("#charts .u-series:first-child .u-value").all_text_contents())


def point_at(page, share):
    """Moves the mouse to a share of the first chart's width, and gives the time that all charts then show."""
    box = page.locator(".u-over").first.bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + 50, steps=3)
    (time,) = times(page)
    return time


def drag(page, start, end):
    first = point_at(page, start)
    page.mouse.down()
    last = point_at(page, end)
    page.mouse.up()
    return first, last


def zoomed_seconds(page):
    start, end = page.url.split("#zoom=")[1].split("-")
    return int(end) - int(start)


def test_charts_share_their_cursor_and_their_zoom(visit, day):
    page = visit(day / "index.html", **DESK)
    whole = point_at(page, 0.9)
    first, last = drag(page, 0.1, 0.3)
    assert first < point_at(page, 0.9) <= last < whole
    start, end = (int(seconds) % 3600 for seconds in page.url.split("#zoom=")[1].split("-"))
    assert [start, end] == pytest.approx([360, 1080], abs=15)
    page.locator(".u-over").first.dblclick()
    assert point_at(page, 0.9) == whole


def test_zoom_is_kept_on_the_way_to_other_pages_and_back(visit, day):
    page = visit(day / "index.html", **DESK)
    drag(page, 0.45, 0.6)
    time = point_at(page, 0.9)
    page.locator("nav").get_by_text("liveness").click()
    assert point_at(page, 0.9) == time
    page.locator(".lane a:visible").first.click()
    assert "incident-2.html" in page.url
    page.get_by_label("Zoom in").click()
    page.locator("nav").get_by_text("Overview").click()
    assert point_at(page, 0.9) == time
    page.go_back()
    assert "detail=" in page.url
    page.go_back()
    page.go_back()
    page.reload()
    assert "index.html" in page.url and point_at(page, 0.9) == time


@pytest.mark.parametrize("width", [390, 720, 1100])
def test_nothing_moves_while_a_chart_is_read(visit, day, width):
    for name in ["index.html", "incident-3.html"]:
        page = visit(day / name, viewport={"width": width, "height": 900})
        places = "[...document.querySelectorAll('.u-over, .u-series')].map((it) => it.offsetTop + ' ' + it.offsetLeft)"
        places = f"[document.body.scrollHeight, ...{places}]"
        settle(page)
        before = page.evaluate(places)
        page.locator(".chart").first.press("p")
        assert "" not in times(page) and page.evaluate(places) == before
        assert page.evaluate(
            "[...document.querySelectorAll('.u-value')].every((it) => it.scrollWidth <= it.clientWidth)"
        )


def test_the_keyboard_finds_a_peak_reads_on_from_it_and_zooms(visit, day):
    page = visit(day / "index.html", **DESK)
    peak = max(value or 0 for value in json.loads((day / "report.json").read_text())["charts"]["latency"]["p99_ms"])
    page.get_by_text("Show all").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("p")
    assert f"p99 {peak / 1000:.3g} s" in page.locator("[aria-live]").text_content()
    (at_the_peak,) = times(page)
    page.keyboard.press("ArrowRight")
    (later,) = times(page)
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("+")
    assert times(page) == {at_the_peak} and at_the_peak < later
    assert zoomed_seconds(page) == pytest.approx(1800, rel=0.01)
    page.keyboard.press("0")
    assert "#" not in page.url


def test_a_finger_reads_a_chart_and_two_zoom_it(visit, day):
    page = visit(day / "index.html", **PHONE)
    page.locator(".u-over").first.evaluate("(it) => it.scrollIntoView({ block: 'center' })")
    box, screen = page.locator(".u-over").first.bounding_box(), page.context.new_cdp_session(page)

    def touch(kind, *shares):
        points = [{"x": box["x"] + share * box["width"], "y": box["y"] + 40} for share in shares]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        return times(page)

    (first,) = touch("touchStart", 0.2)
    (later,) = touch("touchMove", 0.6)
    assert "09:10" < first < "09:14" and "09:34" < later < "09:38"
    touch("touchEnd")
    touch("touchStart", 0.4, 0.6)
    touch("touchMove", 0.1, 0.9)
    touch("touchEnd")
    assert zoomed_seconds(page) == pytest.approx(900, rel=0.05)
    page.get_by_label("Zoom out").tap()
    assert zoomed_seconds(page) == pytest.approx(1800, rel=0.05)


def test_the_numbers_of_incidents_that_lie_close_together_do_not_collide(visit, sample):
    # Incidents of everyday variation, which a tight budget gives, begin within seconds of one another.
    sample.run("report", "--budget=5s", "--out=tight")
    for width in [390, 1100]:
        page = visit(sample.folder / "tight/index.html", viewport={"width": width, "height": 900})
        settle(page)
        boxes = [link.bounding_box() for link in page.locator(".lane").first.locator("a:visible").all()]
        boxes.sort(key=lambda box: box["x"])
        assert len(boxes) > 5 and boxes[0]["x"] >= 0 and boxes[-1]["x"] + boxes[-1]["width"] <= width
        assert all(left["x"] + left["width"] <= right["x"] for left, right in itertools.pairwise(boxes))


def test_zooming_in_on_an_incidents_page_keeps_its_band_in_the_middle(visit, day):
    page = visit(day / "incident-2.html", **DESK)
    incidents = json.loads((day / "report.json").read_text())["incidents"]
    own = next(incident for incident in incidents if incident["number"] == 2)
    middle = sum(datetime.fromisoformat(own[edge]).timestamp() for edge in ("start", "end")) / 2
    for _ in range(3):
        page.get_by_label("Zoom in").click()
    start, end = map(int, page.url.split("#detail=")[1].split("-"))
    assert start < middle < end and end - start < 180


def test_a_legends_switches_work_by_keyboard(visit, day):
    page = visit(day / "index.html", **DESK)
    chart = page.locator(".chart").first
    chart.focus()
    for switch in chart.get_by_role("switch").all():
        while not switch.evaluate("(it) => it === document.activeElement"):
            page.keyboard.press("Tab")
            assert chart.evaluate("(it) => it.contains(document.activeElement)")
        before = switch.get_attribute("aria-checked")
        page.keyboard.press("Enter")
        assert {before, switch.get_attribute("aria-checked")} == {"true", "false"}
    assert chart.get_by_role("switch").count() >= 3


def test_the_arrow_key_visits_each_point_of_a_scatter(visit, day):
    page = visit(day / "model-liveness.html", **DESK)
    charts = json.loads(page.locator("#chart-data").text_content())["charts"]
    at, scatter = next((at, chart) for at, chart in enumerate(charts) if chart.get("shape") == "scatter")
    (_, loads), (_, times_ms) = scatter["series"][:2]
    observed = sorted(
        (point for point in zip(loads, times_ms, strict=True) if None not in point), key=lambda point: point[0]
    )
    page.locator(".chart").nth(at).focus()
    readings = []
    for _ in range(len(observed) + len(scatter.get("curve") or [])):
        page.keyboard.press("ArrowRight")
        readings.append(page.locator("[aria-live]").text_content())
    assert len(observed) > 10 and len({x for x, _ in observed}) < len(observed)
    assert len(set(readings)) >= 0.9 * len(observed)

"""The HTML pages, from files, in Chromium."""

import json

import pytest
from conftest import program
from playwright.sync_api import sync_playwright

NAME = '../x</script><img src=x onerror="alert(1)">'
# For each chart, how many pixels are blue or violet, as only its lines are.
COLOURED = """() => [...document.querySelectorAll(".chart")].map((chart) => {
  const canvas = chart.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((_, at) => at % 4 == 0 && data[at + 3] > 128 && data[at + 2] - data[at + 1] > 20).length;
})"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Chromium looks up its maker's hosts at every start. The pages are files, so no name need resolve.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=offline)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails on a console error, a dialog, or a request for anything else."""
    faults = []

    def open_page(path, **how):
        page = browser.new_page(**how)
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    assert not faults


@pytest.fixture(scope="module")
def pages(sample):
    sample.run("nightly", "--date=2026-03-11", "--out=pages")
    return sample.folder / "pages"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_chart_of_every_page_is_drawn_and_every_link_leads_somewhere(visit, pages, scheme):
    paths = sorted(pages.glob("2026-03-10/*.html"))
    assert len(paths) == 4
    for path in [*paths, pages / "index.html"]:
        page = visit(path, color_scheme=scheme)
        coloured = page.evaluate(COLOURED)
        assert len(coloured) >= 4 and all(coloured), (path, coloured)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for link in page.locator("a").all():
            assert (path.parent / link.get_attribute("href").split("#")[0]).exists()
    assert page.pdf().startswith(b"%PDF")


def test_charts_share_their_cursor_and_their_zoom(visit, pages):
    page = visit(pages / "2026-03-10/index.html", viewport={"width": 1100, "height": 3000})
    box = page.locator(".u-over").first.bounding_box()

    def times_at(share):
        page.mouse.move(box["x"] + share * box["width"], box["y"] + 50, steps=3)
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return set(page.locator(".u-series:first-child .u-value").all_text_contents())

    (whole,) = times_at(0.9)
    (first,) = times_at(0.1)
    page.mouse.down()
    (last,) = times_at(0.3)
    page.mouse.up()
    (zoomed,) = times_at(0.9)
    assert first < zoomed <= last < whole


def test_names_stay_text_and_trace_ids_link_to_the_users_jaeger(visit, sandbox):
    spans = []
    for n in range(1, 41):
        both = {"traceId": f"{n:032x}", "timestamp": (1773133200 + 10 * n) * 10**6, "name": NAME}
        both |= {"duration": 9_000_000 if n == 40 else 500_000, "localEndpoint": {"serviceName": NAME}}
        spans.append({**both, "id": "1" * 16})
        spans.append({**both, "id": "2" * 16, "parentId": "1" * 16, "tags": {"kyc.model": NAME, "gpu.uuid": NAME}})
    (sandbox.folder / "spans.json").write_text(json.dumps(spans))
    sandbox.configure('[attributes]\nkeep_all = true\n[report]\ntrace_url = "http://localhost:16686"')
    sandbox.run("import", "spans.json")
    sandbox.run("report", "--out=out")
    paths = list(sandbox.folder.rglob("*.html"))
    assert [path.parent.name for path in paths] == ["out", "out"]
    for path in paths:
        page = visit(path)
        assert NAME in page.locator("h1").inner_text() and not page.locator("img").count()
        assert page.locator(f'a[href="http://localhost:16686/trace/{40:032x}"]').count()


def test_a_months_page_is_small_and_keeps_its_peak(visit, sandbox):
    month = ["--start=2026-03-01T00:00:00Z", "--duration=31d", "--gpu-interval=600"]
    sandbox.run("simulate", "--verifications=8000", *month)
    sandbox.run("report", "--out=out")
    assert all(path.stat().st_size < 3_000_000 for path in sandbox.folder.glob("out/*.html"))
    charts = json.loads(visit(sandbox.folder / "out/index.html").locator("#chart-data").text_content())["charts"]
    drawn = max(value or 0 for value in dict(charts[0]["series"])["slowest"])
    assert drawn == pytest.approx(max(breach["duration_ms"] for breach in sandbox.json("breaches")), rel=0.01)

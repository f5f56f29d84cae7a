"""The HTML pages, from files, in Chromium."""

import json
import re

import pytest

pytest_plugins = ["browsing"]

NAME = '../x</script><img src=x onerror="alert(1)">'
# For each chart, how many pixels are blue or violet, as only its lines are.
COLOURED = """() => [...document.querySelectorAll(".chart")].map((chart) => {
  const canvas = chart.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((_, at) => at % 4 == 0 && data[at + 3] > 128 && data[at + 2] - data[at + 1] > 20).length;
})"""
# The words that are cut off, or whose letters stand on two lines.
UNREADABLE = r"""() => {
  const [walker, range, found] = [document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), new Range(), []];
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/[a-z]+/gi)) {
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      const [boxes, cell] = [[...range.getClientRects()], walker.currentNode.parentElement.closest("td, .stage, body")];
      const edge = Math.min(innerWidth, cell.getBoundingClientRect().right + 1);
      if (boxes.length > 1 || boxes.some((box) => box.right > edge)) found.push(word[0]);
    }
  }
  return found;
}"""


def load(sandbox, name):
    """Imports forty verifications, of which the last is slow. Everything in them has this name."""
    spans = []
    for n in range(1, 41):
        both = {"traceId": f"{n:032x}", "timestamp": (1773133200 + 10 * n) * 10**6, "name": name}
        both |= {"duration": 9_000_000 if n == 40 else 500_000, "localEndpoint": {"serviceName": name}}
        spans.append({**both, "id": "1" * 16})
        spans.append({**both, "id": "2" * 16, "parentId": "1" * 16, "tags": {"kyc.model": name, "gpu.uuid": name}})
    (sandbox.folder / "spans.json").write_text(json.dumps(spans))
    sandbox.configure('[attributes]\nkeep_all = true\n[report]\ntrace_url = "http://localhost:16686"')
    sandbox.run("import", "spans.json")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_chart_of_every_page_is_drawn_and_every_link_leads_somewhere(visit, day, scheme):
    paths = sorted(day.glob("*.html"))
    assert len(paths) == 10
    for path in [*paths, day.parent / "index.html"]:
        page = visit(path, color_scheme=scheme)
        coloured = page.evaluate(COLOURED)
        assert len(coloured) >= 3 and all(coloured), (path, coloured)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        for link in page.evaluate("[...document.links].map((link) => link.getAttribute('href'))"):
            file, _, section = link.partition("#")
            assert (path.parent / file).is_file() if file else page.locator(f"#{section}").count()


def test_the_overview_leads_with_what_to_do_and_shows_the_pipeline(visit, day):
    page = visit(day / "index.html")
    assert page.locator("h2").all_inner_texts()[:2] == ["What to do", "Where the time goes"]
    to_do = page.locator("#to-do").inner_text()
    assert "Restart the worker on gpu-node-2/1" in to_do and "GPUs to buy: " in to_do
    steps = [sorted(step.locator("h3").all_inner_texts()) for step in page.locator(".step").all()]
    assert steps == [["fetch_media"], ["liveness", "ocr"], ["face_match"], ["sanctions"], ["persist"]]


def test_an_incident_has_one_number_which_leads_to_its_page_from_everywhere(visit, day):
    page = visit(day / "index.html")
    for place in ["h1", "#to-do", "#pipeline", "#ranking", ".lane", "#alerts", "#gpus"]:
        assert page.locator(f'{place} a[href="incident-2.html"]').count(), place
    for name in ["index.html", "model-liveness.html", "incident-2.html"]:
        badges = visit(day / name).locator("a.badge").evaluate_all("(all) => all.map((it) => [it.text, it.href])")
        assert badges and all(link.endswith(f"/incident-{number}.html") for number, link in badges)
    page.locator("h1 a").click()
    assert page.locator("h1").inner_text() == "liveness: gpu-node-2/1 was out of memory"


def test_at_phone_width_all_text_is_on_the_screen_and_no_name_breaks_within_a_word(visit, day, sandbox):
    name = "kyc.services.celery_tasks.document_authenticity_check"
    load(sandbox, name)
    sandbox.run("report", "--out=out")
    for path in [*day.glob("*.html"), day.parent / "index.html", *sandbox.folder.glob("out/*.html")]:
        page = visit(path, viewport={"width": 390, "height": 844})
        assert page.evaluate(UNREADABLE) == [], path
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
    assert name in visit(sandbox.folder / "out/incident-1.html").locator(".waterfall").first.inner_text()


def test_print_has_every_waterfall_in_plain_fills_and_the_incidents_without_a_page(visit, day):
    for name in ["incident-3.html", "model-liveness.html", "index.html"]:
        page = visit(day / name)
        # A pattern or a shading is what some viewers leave blank.
        assert not re.search(rb"/PatternType|/ShadingType", page.pdf(print_background=True))
        page.emulate_media(media="print")
        shown = page.locator("details table" if name == "index.html" else ".waterfall").all()
        assert len(shown) >= (1 if name == "index.html" else 2) and all(it.is_visible() for it in shown)


def test_a_panel_without_data_says_what_is_missing(visit, sandbox):
    sandbox.run("simulate", "--verifications=900", "--duration=20m", "--faults=surge", "--gpu-fields=basic")
    sandbox.run("report", "--out=out")
    for name in ["index.html", "incident-1.html", "model-arcface.html"]:
        unknown = " ".join(visit(sandbox.folder / "out" / name).locator(".unknown").all_inner_texts())
        assert "DCGM_FI_DEV_SM_CLOCK" in unknown and "DCGM_FI_DEV_CLOCKS_EVENT_REASONS" in unknown, name


def test_among_many_gpus_the_culprit_is_drawn_beside_the_mean_and_the_range(visit, sandbox):
    sandbox.run("simulate", "--verifications=4800", "--duration=30m", "--faults=surge,heat", "--gpu-interval=10")
    sandbox.run("report", "--out=out")
    report = json.loads((sandbox.folder / "out/report.json").read_text())
    legend = visit(sandbox.folder / "out/index.html").locator("figure", has_text="GPU utilisation").locator("th")
    drawn = [gpu for gpu in report["gpus"] if gpu["label"] in legend.all_text_contents()]
    assert len(drawn) == 2 and f"mean of {len(report['gpus'])}" in legend.all_text_contents()
    heat = next(incident for incident in report["incidents"] if incident["reason"] == "heat")
    assert heat["gpu"] in [gpu["gpu"] for gpu in drawn] and "others, highest" in legend.all_text_contents()


def test_utilisation_has_one_source_and_an_idle_gpu_that_is_needed_is_kept(visit, day):
    page = visit(day / "index.html")

    def rows(section):
        cells = "(row) => Object.fromEntries([...row.cells].map((it) => [it.dataset.label, it.textContent]))"
        return [row.evaluate(cells) for row in page.locator(f"#{section} tbody tr").all()]

    assert not any("utilisation" in column.lower() for row in rows("capacity") for column in row)
    for model in ["arcface", "liveness", "paddleocr"]:
        table = visit(day / f"model-{model}.html").locator('td[data-label="Mean utilisation"]').all_text_contents()
        assert table and sorted(table) == sorted(it["Mean utilisation"] for it in rows("gpus") if it["Models"] == model)
    advice = {
        alert["Action"] for alert in rows("alerts") if (alert["Alert"], alert["Model"]) == ("GPU idle", "arcface")
    }
    assert advice and all(action.startswith("keep it: arcface") for action in advice)


def test_names_stay_text_and_trace_ids_link_to_the_users_jaeger(visit, sandbox):
    load(sandbox, NAME)
    sandbox.run("report", "--out=out")
    paths = list(sandbox.folder.rglob("*.html"))
    assert [path.parent.name for path in paths] == ["out"] * 3
    for path in paths:
        page = visit(path)
        assert NAME in page.locator("h1").inner_text() and not page.locator("img").count()
        assert page.locator(f'a[href="http://localhost:16686/trace/{40:032x}"]').count()


def test_a_weeks_page_is_small_and_keeps_its_peak(visit, sandbox):
    week = ["--start=2026-03-01T00:00:00Z", "--duration=7d", "--gpu-interval=600"]
    sandbox.run("simulate", "--verifications=8000", *week)
    sandbox.run("report", "--out=out")
    assert all(path.stat().st_size < 3_000_000 for path in sandbox.folder.glob("out/*.html"))
    charts = json.loads(visit(sandbox.folder / "out/index.html").locator("#chart-data").text_content())["charts"]
    drawn = max(value or 0 for value in dict(charts[0]["series"])["slowest"])
    assert drawn == pytest.approx(max(breach["duration_ms"] for breach in sandbox.json("breaches")), rel=0.01)

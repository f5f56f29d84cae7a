import marimo

app = marimo.App(app_title="Study an incident")

with app.setup:
    from datetime import datetime, timedelta

    import ask
    import marimo as mo
    import polars as pl


@app.cell
def _() -> tuple[mo.ui.dropdown]:
    _incidents = [incident for incident in ask.answer("analyze")["incidents"] if incident["model"]]
    mo.stop(not _incidents, mo.md("No incident in this store is a model's."))
    _options = {f"{one['start']}: {one['model']}, {one['cause']}": one for one in _incidents}
    choice = mo.ui.dropdown(_options, value=max(_options, key=lambda label: _options[label]["breaches"]))
    mo.vstack([mo.md("# Study an incident"), choice])
    return (choice,)


@app.cell
def _(choice: mo.ui.dropdown) -> tuple[pl.DataFrame]:
    _start, _end = (datetime.fromisoformat(choice.value[edge]) for edge in ("start", "end"))
    _around = pl.col("start").is_between(_start - timedelta(minutes=5), _end)
    calls = (
        ask.table("calls")
        .filter(_around, pl.col("model") == choice.value["model"])
        .with_columns(during=pl.col("start") >= _start)
        .collect()
    )
    mo.plain_text(f"{choice.value['evidence']}\n{choice.value['next_step']}")
    return (calls,)


@app.cell
def _(calls: pl.DataFrame) -> tuple[pl.DataFrame]:
    _figures = ["wait_ms", "work_ms", "util_pct", "vram_used_mib", "temp_c", "sm_clock_mhz"]
    before_and_during = calls.group_by("gpu", "during").agg(pl.col(_figures).median()).sort("gpu", "during")
    mo.vstack([mo.md("## Each GPU's medians, before and during"), before_and_during])
    return (before_and_during,)


@app.cell
def _(calls: pl.DataFrame) -> tuple[pl.DataFrame]:
    _overlaps = (pl.col("end") >= calls["start"].min()) & (pl.col("start") <= calls["end"].max())
    evidence = ask.table("gpu_evidence").filter(_overlaps, pl.col("model") == calls["model"][0]).collect()
    mo.vstack([mo.md("## What each slowdown's GPU showed"), evidence])
    return (evidence,)


@app.cell
def _(calls: pl.DataFrame) -> None:
    _some = calls.gather_every(calls.height // 4000 + 1)
    mo.hstack([_some.plot.point("start", _figure, color="gpu") for _figure in ("work_ms", "wait_ms")], wrap=True)
    return


if __name__ == "__main__":
    app.run()

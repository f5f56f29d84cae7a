import marimo

app = marimo.App(app_title="Explore a window")

with app.setup:
    import os
    from datetime import timedelta

    import marimo as mo
    import polars as pl

    STORE = os.environ["GPUBLAME_STORE"]


@app.cell
def _() -> tuple[mo.ui.slider]:
    minutes = mo.ui.slider(5, 240, value=60, step=5, label="The store's last minutes", show_value=True)
    mo.vstack([mo.md("# Explore a window\nThe store is plain Parquet, so polars reads it unaided."), minutes])
    return (minutes,)


@app.cell
def _(minutes: mo.ui.slider) -> tuple[pl.DataFrame]:
    _stored = pl.scan_parquet(f"{STORE}/spans/*/*/*.parquet")
    _since = _stored.select(pl.col("start").max()).collect().item() - timedelta(minutes=minutes.value)
    spans = (
        _stored.filter(pl.col("start") >= _since, ~pl.col("odd"))
        .unique(["trace_id", "span_id"])  # A span that was sent twice may be stored twice.
        .select("service", "name", "start", "error", ms=pl.col("duration_ns") / 1e6)
        .collect()
    )
    return (spans,)


@app.cell
def _(spans: pl.DataFrame) -> tuple[pl.DataFrame]:
    operations = (
        spans.group_by("service", "name")
        .agg(spans=pl.len(), errors=pl.col("error").sum(), p50=pl.col("ms").median(), p99=pl.col("ms").quantile(0.99))
        .sort("p99", descending=True)
    )
    mo.vstack([mo.md("## Each operation, in milliseconds"), operations])
    return (operations,)


@app.cell
def _(spans: pl.DataFrame) -> None:
    _slowest = spans.group_by("service", minute=pl.col("start").dt.truncate("1m")).agg(pl.col("ms").max())
    mo.vstack([mo.md("## Each service's slowest span, by minute"), _slowest.plot.line("minute", "ms", color="service")])
    return


if __name__ == "__main__":
    app.run()

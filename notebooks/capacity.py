import marimo

app = marimo.App(app_title="Plan capacity")

with app.setup:
    import ask
    import marimo as mo
    import polars as pl


@app.cell
def _() -> tuple[mo.ui.number]:
    _today = ask.answer("plan")
    target = mo.ui.number(0.1, 50, step=0.1, value=1, label="The breach rate to hold, in percent")
    mo.vstack([mo.md("# Plan capacity"), mo.plain_text("\n".join([_today["verdict"], *_today["warnings"]])), target])
    return (target,)


@app.function
def at_load(load: float, target_pct: float) -> dict[str, float | None]:
    predicted = ask.answer("plan", f"--load={load}")["predicted"]
    sizing = ask.answer("plan", f"--load={load}", f"--target-breach-rate={target_pct}%")["sizing"]
    return {"load": load, "breach_rate": predicted["breach_rate"], "gpus": sizing["gpus"], **sizing["replicas"]}


@app.cell
def _(target: mo.ui.number) -> tuple[pl.DataFrame]:
    loads = pl.DataFrame([at_load(_load, target.value or 1) for _load in (0.5, 1.0, 2.0, 4.0)])
    _legend = "The breach rate is on today's GPUs, and null where they are overloaded. The rest holds the target."
    mo.vstack([mo.md(_legend), loads, loads.plot.line("load", "gpus")])
    return (loads,)


if __name__ == "__main__":
    app.run()

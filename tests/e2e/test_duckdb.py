"""DuckDB reads the store with the queries that the manual gives."""

import re

import duckdb
from conftest import ROOT


def test_the_manuals_queries_count_what_gpublame_counts(sandbox, monkeypatch):
    sandbox.env["GPUBLAME_STORE"] = "gpublame-data"
    for _ in range(2):
        sandbox.run("import", ROOT / "sample-data/traces.jsonl.gz")
    monkeypatch.chdir(sandbox.folder)
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    plain, view = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/store.md").read_text(), re.S)
    assert sum(row[1] for row in database.sql(plain).fetchall()) == 2 * sandbox.count("spans")
    database.execute(view)
    slow = database.sql("select trace_id from spans where parent_span_id is null and duration_ms > 8000").fetchall()
    assert {trace for (trace,) in slow} >= {row["trace_id"] for row in sandbox.json("breaches")}
    assert database.sql("select count(*) from spans").fetchall() == [(sandbox.count("spans"),)]


def test_the_manual_reads_the_derived_tables_and_names_their_columns(sandbox, monkeypatch):
    sandbox.env["GPUBLAME_STORE"] = "gpublame-data"
    sandbox.run("import", *(ROOT / "sample-data").glob("*.gz"))
    files = sandbox.run("reduce").strip()
    monkeypatch.chdir(sandbox.folder)
    page = (ROOT / "docs/tables.md").read_text()
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    for table in ["verifications", "calls", "stage_times", "slowdowns", "gpu_evidence", "breaches"]:
        rows = database.read_parquet(files.replace("TABLE", table), hive_partitioning=False)
        assert len(rows) == sandbox.count(table) > 0
        assert [column for column in rows.columns if f"`{column}`" not in page] == []

    variant = files.split(".")[-2]
    (query,), (script,) = (re.findall(rf"```{kind}\n(.*?)```", page, re.S) for kind in ("sql", "python"))
    assert "thermal_throttle" in [row[1] for row in database.sql(query.replace("1a2b3c4d", variant)).fetchall()]
    exec(script.replace("1a2b3c4d", variant), names := {})
    assert names["waits"]["calls"].sum() == sandbox.count("calls")

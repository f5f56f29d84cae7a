//! Ad-hoc SQL, with polars. A query is planned before anything is read, and its rows are streamed.

mod planner;
mod sources;

use std::io::Write;
use std::num::NonZeroUsize;

use gpublame_telemetry::text::list;
use polars::prelude::*;
use polars::sql::SQLContext;

use crate::frame::Frame;
use crate::tables::Derived;
use crate::{Error, Result, Session};
use sources::Source;

/// The tables that a query may name.
pub const SQL_TABLES: &[&str] = &[
    "spans",
    "gpu_samples",
    "gpu_owners",
    "verifications",
    "calls",
    "breaches",
    "incidents",
    "stage_times",
    "slowdowns",
    "gpu_evidence",
    "failures",
    "changes",
    "completion",
    "gpu_costs",
];

/// The source of each of [`SQL_TABLES`].
const SOURCES: [Source; SQL_TABLES.len()] = [
    Source::Spans,
    Source::GpuSamples,
    Source::GpuOwners,
    Source::Hourly(Derived::Verifications),
    Source::Hourly(Derived::Calls),
    Source::Breaches,
    Source::Incidents,
    Source::Hourly(Derived::StageTimes),
    Source::Hourly(Derived::Slowdowns),
    Source::Hourly(Derived::GpuEvidence),
    Source::Failures,
    Source::Changes,
    Source::Completion,
    Source::GpuCosts,
];

/// A batch of a result has at most this many rows. In Parquet it is a row group.
const BATCH_ROWS: Option<NonZeroUsize> = NonZeroUsize::new(1 << 17);

/// A query that has been planned. Its rows are computed as they are taken.
pub struct SqlRows {
    query: LazyFrame,
    schema: SchemaRef,
}

fn failed(error: PolarsError) -> Error {
    let text = error.to_string();
    let cause = text.split("\n\nResolved plan").next().unwrap_or(&text).trim();
    let hint = match cause.to_lowercase() {
        cause if cause.contains("relation") => format!("; the tables are {}", list(SQL_TABLES)),
        cause if cause.contains("compar") && cause.contains("datetime") => {
            "; write a time in UTC, as '2026-03-10 09:30:00'".into()
        }
        _ => String::new(),
    };
    Error::Sql(format!("the query failed: {cause}{hint}"))
}

fn parse(query: &str, tables: impl IntoIterator<Item = LazyFrame>) -> Result<LazyFrame> {
    let mut context = SQLContext::new();
    SQL_TABLES.iter().zip(tables).for_each(|(name, table)| context.register(name, table));
    context.execute(query).map_err(failed)
}

impl Session<'_> {
    /// Runs a query over the window's rows, and gives its whole result.
    pub fn sql(&self, query: &str) -> Result<Frame> {
        let rows = self.sql_rows(query)?;
        let mut all = DataFrame::empty_with_schema(&rows.schema);
        rows.for_each_batch(|batch| all.vstack_mut_owned(batch.0).map(drop).map_err(Error::from))?;
        Ok(Frame(all))
    }

    /// Plans a query over the window's rows, for a result that may not fit in memory.
    pub fn sql_rows(&self, query: &str) -> Result<SqlRows> {
        let empty = self.empty_sources(&SOURCES)?;
        let scans = planner::scans(parse(query, empty.iter().map(|table| table.clone().lazy()))?)
            .map_err(failed)?;
        let table = |(source, empty): (Source, DataFrame)| {
            let own = Vec::from_iter(
                scans.iter().filter(|scan| scan.table == empty.get_column_names_owned()),
            );
            if own.is_empty() { Ok(empty.lazy()) } else { self.source(source, empty, &own) }
        };
        let mut query =
            parse(query, SOURCES.into_iter().zip(empty).map(table).collect::<Result<Vec<_>>>()?)?;
        Ok(SqlRows { schema: query.collect_schema().map_err(failed)?, query })
    }
}

impl SqlRows {
    /// The names of the columns.
    pub fn columns(&self) -> Vec<&str> {
        self.schema.iter_names().map(PlSmallStr::as_str).collect()
    }

    /// Hands the rows to `take` in order, a batch at a time, and gives their number.
    pub fn for_each_batch<E: From<Error>>(
        self,
        mut take: impl FnMut(Frame) -> std::result::Result<(), E>,
    ) -> std::result::Result<usize, E> {
        let (send, batches) = std::sync::mpsc::sync_channel(0);
        let sink = PlanCallback::new(move |batch: DataFrame| Ok(send.send(batch).is_err()));
        let query = self.query.sink_batches(sink, true, BATCH_ROWS).map_err(failed)?;
        std::thread::scope(|scope| {
            let running = scope.spawn(|| query.collect_with_engine(Engine::Streaming).map(drop));
            let rows = batches.into_iter().try_fold(0, |rows, batch| {
                let height = batch.height();
                take(Frame(batch)).map(|()| rows + height)
            });
            let ended = running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            rows.and_then(|rows| Ok(ended.map(|()| rows).map_err(failed)?))
        })
    }

    /// Writes a Parquet file, and gives the number of its rows.
    pub fn write_parquet(self, out: impl Write) -> Result<usize> {
        let mut file = ParquetWriter::new(out).batched(&self.schema)?;
        let rows = self.for_each_batch(|mut batch| {
            file.write_batch(batch.0.rechunk_mut()).map_err(Error::from)
        })?;
        file.finish()?;
        Ok(rows)
    }
}

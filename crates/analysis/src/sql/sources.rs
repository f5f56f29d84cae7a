//! The tables of `sql` as streams. Each is read a slice of time at a time, and only in the columns that are needed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

use gpublame_store::Table;
use gpublame_telemetry::time::{HOUR, Window, hour_of};
use gpublame_trace::Interner;
use polars::prelude::*;

use super::planner::Scan;
use crate::columns::Columns;
use crate::findings::{Costs, breaches_table, changes_table, failures_table, incidents_table};
use crate::fleets::read_fleet;
use crate::frame::from_parquet;
use crate::tables::{self, Derived};
use crate::{Error, Result, Session};

/// A slice of spans has about this many stored bytes, which are some 100,000 rows.
const SLICE_BYTES: u64 = 2 << 20;
/// A row group at a slice's edge is decoded twice, so where only a few columns are read, slices are longer.
const FEW_COLUMNS: usize = 4;
const LONG_SLICE_BYTES: u64 = 8 << 20;
/// The files of a derived table wait for the query in memory up to this size, and beyond it in a temporary file.
const SPOOL_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Spans,
    GpuSamples,
    GpuOwners,
    Breaches,
    Failures,
    Incidents,
    Changes,
    Completion,
    GpuCosts,
    Hourly(Derived),
}

/// Reads some columns of the slice with an index.
type Reader = Box<dyn Fn(usize, &[&str]) -> Result<DataFrame> + Send + Sync>;

impl Source {
    /// The column by which its rows are divided into hours.
    fn time_column(self) -> &'static str {
        match self {
            Source::GpuSamples => "time",
            Source::Changes => "since",
            Source::Hourly(Derived::Calls | Derived::StageTimes) => "trace_start",
            _ => "start",
        }
    }
}

impl Session<'_> {
    /// Each table with no rows.
    pub(super) fn empty_sources(&self, sources: &[Source]) -> Result<Vec<DataFrame>> {
        let derived = sources.iter().filter_map(|source| {
            if let Source::Hourly(table) = source { Some(*table) } else { None }
        });
        let mut derived = self.empty_tables(&Vec::from_iter(derived))?.into_iter();
        let empty = |source: &Source| match source {
            Source::Spans => tables::spans_table(&[], &Interner::new(&self.query.mapping), None),
            Source::GpuSamples => tables::samples(&[], None),
            Source::GpuOwners => Ok(self.gpu_owners()?.clear()),
            Source::Breaches => breaches_table(&[]),
            Source::Failures => failures_table(&[]),
            Source::Incidents => incidents_table(&[]),
            Source::Changes => changes_table(&[]),
            Source::Completion => Costs::default().completion_table(),
            Source::GpuCosts => Costs::default().gpu_costs_table(),
            Source::Hourly(_) => Ok(derived.next().unwrap_or_default()),
        };
        sources.iter().map(empty).collect()
    }

    fn gpu_owners(&self) -> Result<DataFrame> {
        let holds = self
            .inventory
            .gpus
            .iter()
            .flat_map(|(gpu, entry)| entry.holds.iter().map(move |hold| (gpu, hold)));
        let holds = holds.filter(|(_, hold)| {
            hold.start_ns < self.query.window.until && hold.end_ns >= self.query.window.since
        });
        Columns::of(&Vec::from_iter(holds))
            .text("gpu", |(gpu, _)| gpu)
            .text("pod", |(_, hold)| &hold.pod)
            .time("start", |(_, hold)| hold.start_ns)
            .time("end", |(_, hold)| hold.end_ns)
            .build()
    }

    /// A table for a query that reads it in these places.
    pub(super) fn source(
        &self,
        source: Source,
        empty: DataFrame,
        scans: &[&Scan],
    ) -> Result<LazyFrame> {
        let (snapshot, slices) = (self.cache.snapshot.clone(), self.slices(source, scans)?);
        let count = slices.len();
        let read: Reader = match source {
            Source::GpuOwners => return Ok(self.gpu_owners()?.lazy()),
            Source::Breaches => return Ok(self.findings()?.breaches_table()?.0.lazy()),
            Source::Failures => return Ok(self.findings()?.failures_table()?.0.lazy()),
            Source::Incidents => {
                return Ok(self.findings_with_status()?.incidents_table()?.0.lazy());
            }
            Source::Changes => return Ok(self.findings()?.changes_table()?.0.lazy()),
            Source::Completion => return Ok(self.costs()?.completion_table()?.lazy()),
            Source::GpuCosts => return Ok(self.costs()?.gpu_costs_table()?.lazy()),
            _ if slices.is_empty() => return Ok(empty.lazy()),
            Source::Spans => {
                let may_repeat: Vec<bool> = slices
                    .iter()
                    .map(|slice| self.cache.may_repeat(hour_of(slice.since), false))
                    .collect::<Result<_>>()?;
                let mapping = self.query.mapping.clone();
                Box::new(move |at, columns| {
                    tables::spans(&snapshot, &mapping, slices[at], columns, may_repeat[at])
                })
            }
            Source::GpuSamples => Box::new(move |at, columns| {
                let fleet = read_fleet(&snapshot, hour_of(slices[at].since))?;
                tables::samples(&tables::sample_rows(&fleet, slices[at]), Some(columns))
            }),
            Source::Hourly(table) => {
                self.spool(table, Vec::from_iter(slices.iter().map(|slice| hour_of(slice.since))))?
            }
        };
        let mut columns = Vec::from_iter(
            empty
                .get_column_names_owned()
                .into_iter()
                .filter(|name| scans.iter().any(|scan| scan.columns.contains(name))),
        );
        // A count of rows needs some column.
        columns.extend(columns.is_empty().then(|| source.time_column().into()));
        stream(count, read, columns, empty)
    }

    /// The slices of time in which the query may keep a row.
    fn slices(&self, source: Source, scans: &[&Scan]) -> Result<Vec<Window>> {
        let table = if source == Source::GpuSamples { Table::GpuSamples } else { Table::Spans };
        let columns = BTreeSet::from_iter(scans.iter().flat_map(|scan| &scan.columns));
        let slice_bytes = if columns.len() <= FEW_COLUMNS { LONG_SLICE_BYTES } else { SLICE_BYTES };
        let mut slices = Vec::new();
        for hour in self.hours(table).into_iter().map(Window::hour) {
            let parts = if source == Source::Spans {
                (self.cache.snapshot.bytes(table, hour) / slice_bytes).min(3600) as i64 + 1
            } else {
                1
            };
            let edge = |part: i64| {
                if part == parts { hour.until } else { hour.since + HOUR / parts * part }
            };
            slices.extend((0..parts).map(|part| {
                Window { since: edge(part), until: edge(part + 1) }.intersect(self.query.window)
            }));
        }
        slices.retain(|slice| slice.length() > 0);
        let kept: Vec<Vec<bool>> = scans
            .iter()
            .map(|scan| scan.may_keep(source.time_column(), &slices))
            .collect::<Result<_>>()?;
        Ok(slices
            .into_iter()
            .enumerate()
            .filter(|(at, _)| kept.iter().any(|own| own[*at]))
            .map(|(_, slice)| slice)
            .collect())
    }

    /// Takes a copy of a derived table's files, so that no other query can replace one while this one runs.
    fn spool(&self, table: Derived, hours: Vec<i64>) -> Result<Reader> {
        let failed = |error: std::io::Error| {
            Error::Sql(format!(
                "cannot use a temporary file in {}: {error}",
                std::env::temp_dir().display()
            ))
        };
        let spool = Mutex::new((tempfile::spooled_tempfile(SPOOL_BYTES), BTreeMap::new()));
        self.for_each_table(&hours, &[table], |hour, _, bytes| {
            let (file, places) = &mut *spool.lock().unwrap_or_else(PoisonError::into_inner);
            places.insert(hour, (file.stream_position().map_err(failed)?, bytes.len()));
            file.write_all(&bytes).map_err(failed)
        })?;
        Ok(Box::new(move |at, columns| {
            let mut spool = spool.lock().unwrap_or_else(PoisonError::into_inner);
            let (file, places) = &mut *spool;
            let (start, length) = places[&hours[at]];
            let mut bytes = vec![0; length];
            file.seek(SeekFrom::Start(start))
                .and_then(|_| file.read_exact(&mut bytes))
                .map_err(failed)?;
            drop(spool);
            Ok(from_parquet(bytes, Some(columns))?)
        }))
    }
}

/// A lazy frame of all slices in order. Columns that are not read are null, which takes no memory.
///
/// polars divides a frame evenly among its threads. So the slices' indexes come in frames of one row for
/// each thread, and each row is turned into its slice when its turn comes.
fn stream(
    slices: usize,
    read: Reader,
    columns: Vec<PlSmallStr>,
    empty: DataFrame,
) -> Result<LazyFrame> {
    let indexes = Vec::from_iter(0..slices as u32);
    let turns =
        indexes.chunks(rayon::current_num_threads()).map(|some| Ok(df!("slice" => some)?.lazy()));
    let schema = empty.schema().clone();
    let load = move |indexes: DataFrame| {
        let (mut all, wanted) =
            (empty.clone(), Vec::from_iter(columns.iter().map(PlSmallStr::as_str)));
        for index in indexes.column("slice")?.u32()?.iter().flatten() {
            let some = read(index as usize, &wanted)
                .map_err(|error| polars_err!(ComputeError: "{error}"))?;
            let column = |blank: &Column| {
                some.column(blank.name()).cloned().unwrap_or_else(|_| {
                    Column::full_null(blank.name().clone(), some.height(), blank.dtype())
                })
            };
            let slice =
                DataFrame::new(some.height(), empty.columns().iter().map(column).collect())?;
            all = if all.height() == 0 { slice } else { all.vstack(&slice)? };
        }
        Ok(all)
    };
    let indexes = concat(turns.collect::<Result<Vec<_>>>()?, UnionArgs::default())?;
    Ok(indexes.map(
        load,
        OptFlags::STREAMING,
        Some(Arc::new(move |_: &Schema| Ok(schema.clone()))),
        Some("slices"),
    ))
}

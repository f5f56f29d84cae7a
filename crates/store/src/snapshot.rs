//! What a query reads: the Parquet files, and the log's rows beside them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use gpublame_telemetry::columns::{SampleColumns, SpanColumns, SpanHeads, SpanLabels};
use gpublame_telemetry::time::{Window, plausible};
use gpublame_telemetry::{Batch, TraceId};
use xxhash_rust::xxh3::Xxh3;

use crate::labels::KeyLabel;
use crate::names::Names;
use crate::objects::Objects;
use crate::part::{self, Group, Part, Wanted};
use crate::{Error, Result, Store, Table, encode, layout, log};

/// How many files of a bucket are fetched at once.
const AT_ONCE: usize = 16;
/// How many times an hour is listed again when its files are replaced while it is read.
const LISTINGS: usize = 20;

/// Everything acknowledged up to one moment, and perhaps some that came later. Rows may repeat.
///
/// A damaged file is passed over and remembered, so that the answer can say so.
#[derive(Debug)]
pub struct Snapshot {
    objects: Arc<dyn Objects>,
    key: Option<String>,
    keeps_names: bool,
    labels: Option<Arc<[KeyLabel]>>,
    /// The mark of the last purge that had ended before it was taken.
    pub(crate) last_purge: bytes::Bytes,
    pub(crate) parts: BTreeMap<(Table, i64), Vec<Part>>,
    /// What is missing from `parts`, with its hour if that is known.
    lost: BTreeSet<(Option<i64>, String)>,
    /// The parts that turned out to be damaged.
    damage: Mutex<BTreeSet<(Option<i64>, String)>>,
}

/// Spans that are fetched and still compressed. Decoded, they take four times the room.
pub struct PackedSpans {
    part: Part,
    group: Group,
}

pub(crate) fn list(
    objects: &Arc<dyn Objects>,
    table: Table,
    folder: &str,
) -> Result<Vec<(i64, Part)>> {
    let files = objects.list(folder)?.into_iter().filter(|object| object.key.ends_with(".parquet"));
    Ok(files
        .filter_map(|object| {
            Some((layout::hour_of_key(&object.key)?, Part::stored(table, object, objects)))
        })
        .collect())
}

impl Snapshot {
    pub(crate) fn take(store: &Store, with_log: bool) -> Result<Snapshot> {
        store.exists()?;
        let last_purge = store.last_purge()?;
        let (objects, mut parts, mut damage) =
            (store.objects.clone(), BTreeMap::<_, Vec<Part>>::new(), BTreeSet::new());
        if let Some(folder) = store.log_folder.as_ref().filter(|_| with_log) {
            for segment in log::segments(folder)? {
                let (names, (rows, problem)) = (log::names(&segment), log::read(&segment)?);
                damage.extend(problem.map(|problem| (None, problem.to_string())));
                for (table, hour, bytes) in encode::files(&rows, &[], names)? {
                    parts
                        .entry((table, hour))
                        .or_default()
                        .push(Part::logged(table, bytes, &objects));
                }
            }
            damage.extend(
                log::set_aside(folder)?
                    .iter()
                    .map(|path| (None, format!("{} was set aside as damaged", path.display()))),
            );
        }
        for table in Table::ALL {
            list(&objects, table, table.folder())?
                .into_iter()
                .for_each(|(hour, part)| parts.entry((table, hour)).or_default().push(part));
        }
        for object in objects.list(layout::DAMAGED)? {
            damage.insert((
                layout::hour_of_key(&object.key),
                format!("{} was set aside as damaged", objects.path(&object.key).display()),
            ));
        }
        Ok(Snapshot {
            objects,
            key: store.key.clone(),
            keeps_names: store.keeps_names,
            labels: store.labels.clone(),
            last_purge,
            parts,
            lost: damage,
            damage: Mutex::default(),
        })
    }

    /// The attribute given to [`Store::with_key`].
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// The hours that hold rows of a table, in order.
    pub fn hours(&self, table: Table) -> impl DoubleEndedIterator<Item = i64> {
        self.parts.keys().filter(move |key| key.0 == table).map(|key| key.1)
    }

    fn within(&self, table: Table, window: Window) -> impl Iterator<Item = (i64, &[Part])> {
        let (first, last) = window.hours().into_inner();
        self.parts
            .range((table, first)..)
            .take_while(move |(key, _)| **key <= (table, last))
            .map(|(key, parts)| (key.1, &parts[..]))
    }

    /// Whether a table has rows in the hours that the window touches.
    pub fn has(&self, table: Table, window: Window) -> bool {
        self.within(table, window).next().is_some()
    }

    /// A number that changes whenever the table's rows do, in the hours that the window touches.
    pub fn fingerprint(&self, table: Table, window: Window) -> u128 {
        let mut hash = Xxh3::new();
        for part in self.within(table, window).flat_map(|(_, parts)| parts) {
            hash.update(part.object.key.as_bytes());
            hash.update(
                [part.object.size.to_le_bytes(), part.object.modified_ns.to_le_bytes()]
                    .as_flattened(),
            );
        }
        hash.digest128()
    }

    /// The bytes of a table's files in the hours that the window touches.
    pub fn bytes(&self, table: Table, window: Window) -> u64 {
        self.within(table, window).flat_map(|(_, parts)| parts).map(|part| part.object.size).sum()
    }

    /// The stored rows of a table in the hours that the window touches, without those of damaged files.
    pub fn stored_rows(&self, table: Table, window: Window) -> Result<usize> {
        let mut all = 0;
        for (hour, parts) in self.within(table, window) {
            let add = |_: &Part, rows: usize| {
                all += rows;
                Ok(())
            };
            self.visit(table, hour, parts, |part| Ok(part.summary()?.rows), add)?;
        }
        Ok(all)
    }

    /// From a table's first row to its last, leaving out those with impossible times.
    pub fn range(&self, table: Table) -> Option<Window> {
        let hours = || self.hours(table).filter(|&hour| plausible(Window::hour(hour).since));
        let covered = |hour: i64| {
            let mut all = Vec::new();
            // An hour that cannot be read is reported by the query that needs it.
            let _ = self.visit(
                table,
                hour,
                &self.parts[&(table, hour)],
                |part| Ok(part.summary()?.covers),
                |_, covers| {
                    all.push(covers);
                    Ok(())
                },
            );
            all.into_iter()
        };
        let since = hours().find_map(|hour| covered(hour).map(|rows| rows.since).min())?;
        let until = hours().rev().find_map(|hour| covered(hour).map(|rows| rows.until).max())?;
        Some(Window { since, until })
    }

    /// What could not be read so far, in the hours that the window touches.
    pub fn damage(&self, window: Window) -> Vec<String> {
        let damage = self.damage.lock().unwrap_or_else(PoisonError::into_inner);
        self.lost
            .union(&damage)
            .filter(|(hour, _)| hour.is_none_or(|hour| window.hours().contains(&hour)))
            .map(|(_, problem)| problem.clone())
            .collect()
    }

    /// Whether a read has passed over a file, in the hours that the window touches.
    pub fn met_damage(&self, window: Window) -> bool {
        self.damage
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .filter_map(|(hour, _)| *hour)
            .any(|hour| window.hours().contains(&hour))
    }

    /// Reads the spans that start in a window, perhaps only those of some traces. Others come with them.
    pub fn spans(
        &self,
        window: Window,
        traces: Option<&(dyn Fn(TraceId) -> bool + Sync)>,
        mut visit: impl FnMut(SpanHeads, PackedSpans),
    ) -> Result<()> {
        self.read(Table::Spans, Wanted { window, traces, ..Wanted::ALL }, |part, group| {
            visit(part.heads(&group)?, PackedSpans { part: part.clone(), group });
            Ok(())
        })
    }

    /// Reads the row groups in a window that hold a link, or a key if one is in use.
    pub(crate) fn correlated_spans(
        &self,
        window: Window,
        mut visit: impl FnMut(SpanHeads, SpanColumns),
    ) -> Result<()> {
        let any_of: &[&str] = if self.key.is_some() { &["links", "keys"] } else { &["links"] };
        self.read(Table::Spans, Wanted { window, any_of, ..Wanted::ALL }, |part, group| {
            visit(part.heads(&group)?, part.span_columns(&group)?);
            Ok(())
        })
    }

    /// Reads only the attributes and resources of the spans that start in a window. Others come with them.
    pub fn labels(&self, window: Window, mut visit: impl FnMut(SpanLabels)) -> Result<()> {
        let is_wanted = |name: &str| SpanLabels::COLUMNS.contains(&name);
        let wanted = Wanted { window, columns: Some(&is_wanted), ..Wanted::ALL };
        self.read(Table::Spans, wanted, |part, group| part.labels(&group).map(&mut visit))
    }

    /// Reads only some columns of the spans that start in a window. Others come with them, and the
    /// columns that were not read are blank.
    pub fn span_columns(
        &self,
        window: Window,
        columns: &[&str],
        mut visit: impl FnMut(SpanColumns),
    ) -> Result<()> {
        let is_wanted = |name: &str| name == "start" || columns.contains(&name);
        let wanted = Wanted { window, columns: Some(&is_wanted), ..Wanted::ALL };
        self.read(Table::Spans, wanted, |part, group| {
            part.some_span_columns(&group).map(&mut visit)
        })
    }

    /// Decodes what [`Snapshot::spans`] gave. None if it turns out to be damaged.
    pub fn decode(&self, PackedSpans { part, group }: &PackedSpans) -> Option<SpanColumns> {
        let hour = layout::hour_of_key(&part.object.key);
        part.span_columns(group).inspect_err(|error| self.note_damage(hour, error)).ok()
    }

    fn note_damage(&self, hour: Option<i64>, error: &Error) {
        self.damage
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert((hour, error.to_string()));
    }

    /// Reads the samples in a window, perhaps only who held which GPU. Others come with them.
    pub fn samples(
        &self,
        window: Window,
        with_readings: bool,
        visit: impl FnMut(SampleColumns),
    ) -> Result<()> {
        self.sample_columns(window, |name| with_readings && name != "gpu", visit)
    }

    /// Reads who held which GPU, and some other columns. Those that are not read are missing in every row.
    pub fn sample_columns(
        &self,
        window: Window,
        is_read: impl Fn(&str) -> bool + Sync,
        mut visit: impl FnMut(SampleColumns),
    ) -> Result<()> {
        let is_wanted = |name: &str| SampleColumns::IDENTITY.contains(&name) || is_read(name);
        self.read(
            Table::GpuSamples,
            Wanted { window, columns: Some(&is_wanted), ..Wanted::ALL },
            |part, group| part.samples(&group).map(&mut visit),
        )
    }

    /// The rows of some tables in a window.
    pub fn rows(&self, tables: &[Table], window: Window) -> Result<Batch> {
        let mut rows = Batch::default();
        if tables.contains(&Table::Spans) {
            self.read(Table::Spans, Wanted { window, ..Wanted::ALL }, |part, group| {
                rows.spans.extend(
                    part.spans(&group)?.into_iter().filter(|span| window.contains(span.start_ns)),
                );
                Ok(())
            })?;
        }
        if tables.contains(&Table::GpuSamples) {
            self.samples(window, true, |columns| {
                rows.samples
                    .extend(columns.samples().filter(|sample| window.contains(sample.time_ns)))
            })?;
        }
        Ok(rows)
    }

    pub(crate) fn read(
        &self,
        table: Table,
        wanted: Wanted,
        mut visit: impl FnMut(&Part, Group) -> Result<()>,
    ) -> Result<()> {
        let with_keys = |name: &str| name == "keys" || wanted.columns.is_none_or(|is| is(name));
        let wanted = match self.labels {
            Some(_) => Wanted { columns: Some(&with_keys), ..wanted },
            None => wanted,
        };
        self.within(table, wanted.window).try_for_each(|(hour, parts)| {
            self.visit(
                table,
                hour,
                parts,
                |part| part.fetch(wanted),
                |part, groups| {
                    groups.into_iter().try_for_each(|mut group| {
                        group.masks_names =
                            !self.keeps_names && part.summary()?.names == Names::Earlier;
                        group.labels.clone_from(&self.labels);
                        visit(part, group)
                    })
                },
            )
        })
    }

    fn visit<T: Send>(
        &self,
        table: Table,
        hour: i64,
        parts: &[Part],
        fetch: impl Fn(&Part) -> Result<T> + Sync,
        mut visit: impl FnMut(&Part, T) -> Result<()>,
    ) -> Result<()> {
        let (mut parts, mut done) = (std::borrow::Cow::Borrowed(parts), BTreeSet::new());
        for listing in 1.. {
            let mut pending = part::current(&parts);
            pending.retain(|part| !done.contains(&part.object.key));
            let mut gone = None;
            for some in pending.chunks(if self.objects.is_remote() { AT_ONCE } else { 1 }) {
                let fetched: Vec<Result<T>> = std::thread::scope(|scope| {
                    let others: Vec<_> =
                        some[1..].iter().map(|part| scope.spawn(|| fetch(part))).collect();
                    let joined = others.into_iter().map(|other| {
                        other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    });
                    [fetch(some[0])].into_iter().chain(joined).collect()
                });
                for (part, fetched) in some.iter().zip(fetched) {
                    done.insert(part.object.key.clone());
                    match fetched.and_then(|fetched| visit(part, fetched)) {
                        Err(error) if error.is_not_found() => gone = Some(error),
                        Err(error @ Error::Damaged { .. }) => self.note_damage(Some(hour), &error),
                        other => other?,
                    }
                }
            }
            match gone {
                None => break,
                Some(error) if listing == LISTINGS => return Err(error),
                Some(_) => {
                    parts = list(&self.objects, table, &layout::hour_folder(table, hour))?
                        .into_iter()
                        .map(|(_, part)| part)
                        .collect()
                }
            }
        }
        Ok(())
    }
}

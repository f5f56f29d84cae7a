//! Makes a frame of a list, a column at a time, and builds only the columns that are wanted.

use polars::prelude::*;
use polars::series::IsSorted;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::frame::{Frame, stacked};

/// So many rows stay in the processor's cache while one column after another is made of them.
const BLOCK: usize = 4096;
/// Groups are aggregated a few at a time, with about this many rows, so that their columns reuse one piece of memory.
const ROWS_IN_A_QUERY: usize = 1 << 15;

pub struct Columns<'a, T> {
    rows: &'a [T],
    /// None stands for all columns but the internal ones.
    wanted: Option<&'a [&'a str]>,
    columns: Vec<Column>,
}

impl<'a, T> Columns<'a, T> {
    pub fn of(rows: &'a [T]) -> Self {
        Columns::some(rows, None)
    }

    pub fn some(rows: &'a [T], wanted: Option<&'a [&'a str]>) -> Self {
        Columns { rows, wanted, columns: Vec::new() }
    }

    /// The columns after this are for the crate's own queries, and are built only when they are named.
    pub fn internal(self) -> Self {
        Columns { wanted: self.wanted.or(Some(&[])), ..self }
    }

    fn with<C: IntoColumn>(
        mut self,
        name: &str,
        build: impl FnOnce(std::slice::Iter<'a, T>) -> C,
    ) -> Self {
        if self.wanted.is_none_or(|names| names.contains(&name)) {
            self.columns.push(build(self.rows.iter()).into_column().with_name(name.into()));
        }
        self
    }

    pub fn optional_text<S: AsRef<str>>(
        self,
        name: &str,
        cell: impl Fn(&'a T) -> Option<S>,
    ) -> Self {
        self.with(name, |rows| StringChunked::from_iter_options("".into(), rows.map(cell)))
    }

    pub fn text<S: AsRef<str>>(self, name: &str, cell: impl Fn(&'a T) -> S) -> Self {
        self.optional_text(name, |row| Some(cell(row)))
    }

    /// Text with few different values, each of which is held once. They are told apart by their addresses.
    pub fn label<'w>(self, name: &str, cell: impl Fn(&'a T) -> Option<&'w str>) -> Self {
        self.with(name, |rows| {
            let (mut indexes, mut labels) = (FxHashMap::default(), Vec::new());
            let index = |row| {
                let label = cell(row);
                *indexes.entry(label.map(|label| (label.as_ptr(), label.len()))).or_insert_with(
                    || {
                        labels.push(label);
                        labels.len() as IdxSize - 1
                    },
                )
            };
            let indexes = IdxCa::from_vec("".into(), rows.map(index).collect());
            StringChunked::from_slice_options("".into(), &labels).take(&indexes).unwrap_or_default()
        })
    }

    fn numbers<N: PolarsNumericType>(
        rows: std::slice::Iter<'a, T>,
        cell: impl Fn(&'a T) -> Option<N::Native>,
    ) -> ChunkedArray<N> {
        // Most columns have no nulls, and are then filled without a bitmap.
        let mut has_nulls = false;
        let value = |row| {
            let value = cell(row);
            has_nulls |= value.is_none();
            value.unwrap_or_default()
        };
        let values = rows.clone().map(value).collect();
        ChunkedArray::from_vec_validity(
            "".into(),
            values,
            has_nulls.then(|| rows.map(|row| cell(row).is_some()).collect()),
        )
    }

    pub fn real<V: Into<Option<f64>>>(self, name: &str, cell: impl Fn(&'a T) -> V) -> Self {
        self.with(name, |rows| Self::numbers::<Float64Type>(rows, |row| cell(row).into()))
    }

    /// Numbers of which seven digits are enough.
    pub fn real32(self, name: &str, cell: impl Fn(&'a T) -> f32) -> Self {
        self.with(name, |rows| Float32Chunked::from_vec("".into(), rows.map(cell).collect()))
    }

    pub fn integer<V: Into<Option<i64>>>(self, name: &str, cell: impl Fn(&'a T) -> V) -> Self {
        self.with(name, |rows| Self::numbers::<Int64Type>(rows, |row| cell(row).into()))
    }

    pub fn count(self, name: &str, cell: impl Fn(&'a T) -> usize) -> Self {
        self.integer(name, |row| cell(row) as i64)
    }

    pub fn flag(self, name: &str, cell: impl Fn(&'a T) -> bool) -> Self {
        self.with(name, |rows| BooleanChunked::from_iter_values("".into(), rows.map(cell)))
    }

    pub fn time(self, name: &str, cell: impl Fn(&'a T) -> i64) -> Self {
        self.with(name, |rows| {
            let cells = Int64Chunked::from_vec("".into(), rows.map(cell).collect());
            cells.into_datetime(TimeUnit::Nanoseconds, Some(TimeZone::UTC)).into_series()
        })
    }

    pub fn build(self) -> Result<DataFrame> {
        Ok(DataFrame::new(self.rows.len(), self.columns)?)
    }

    pub fn frame(self) -> Result<Frame> {
        self.build().map(Frame)
    }
}

/// Aggregates each group of a table's rows, within which `labels` are the same. Grouping by a number is far
/// quicker than by texts, which are then built for one row of each group. `table` builds some columns of some rows.
pub fn aggregate<'a, T: Clone + 'a>(
    groups: impl Iterator<Item = &'a [T]>,
    table: impl Fn(&[T], &[&str]) -> Result<DataFrame>,
    labels: &[&str],
    figures: Vec<Expr>,
) -> Result<DataFrame> {
    let inputs =
        Vec::from_iter(figures.iter().flat_map(|figure| figure.clone().meta().root_names()));
    let inputs = Vec::from_iter(inputs.iter().map(|name| name.as_str()));
    let mut groups = groups.filter(|rows| !rows.is_empty()).peekable();
    let (mut all, mut firsts) = (Vec::new(), Vec::new());
    while all.is_empty() || groups.peek().is_some() {
        let (mut some, mut keys) = (Vec::new(), Vec::new());
        while let Some(rows) = groups.next_if(|_| keys.len() < ROWS_IN_A_QUERY) {
            keys.resize(keys.len() + rows.len(), firsts.len() as u32);
            firsts.push(rows[0].clone());
            some.push(rows);
        }
        let mut frame = in_blocks(&some, |rows| table(rows, &inputs))?;
        let keys =
            UInt32Chunked::from_vec("key".into(), keys).with_sorted_flag(IsSorted::Ascending);
        frame.with_column(keys.into_column())?;
        all.push(frame.lazy().group_by_stable(["key"]).agg(&figures).collect()?.drop("key")?);
    }
    Ok(stacked(all)?.collect()?.hstack(table(&firsts, labels)?.columns())?)
}

/// The table of some groups' rows, made a block at a time.
fn in_blocks<T: Clone>(
    groups: &[&[T]],
    table: impl Fn(&[T]) -> Result<DataFrame>,
) -> Result<DataFrame> {
    let (mut frame, mut block) = (table(&[])?, Vec::with_capacity(BLOCK));
    for some in groups.iter().flat_map(|rows| rows.chunks(BLOCK)) {
        block.extend_from_slice(some);
        if block.len() >= BLOCK {
            frame.vstack_mut_owned(table(&block)?)?;
            block.clear();
        }
    }
    frame.vstack_mut_owned(table(&block)?)?.rechunk_mut();
    Ok(frame)
}

//! Makes a frame of a list, a column at a time, and builds only the columns that are wanted.

use std::borrow::Borrow;

use polars::prelude::*;
use polars::series::IsSorted;
use rustc_hash::FxHashMap;

use crate::Result;
use crate::frame::{Frame, vstacked};

/// Groups are aggregated together while they have no more rows than this.
const ROWS_AT_ONCE: usize = 1 << 17;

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

    pub fn optional_time(self, name: &str, cell: impl Fn(&'a T) -> Option<i64>) -> Self {
        self.with(name, |rows| {
            Self::numbers::<Int64Type>(rows, cell)
                .into_datetime(TimeUnit::Nanoseconds, Some(TimeZone::UTC))
                .into_series()
        })
    }

    pub fn time(self, name: &str, cell: impl Fn(&'a T) -> i64) -> Self {
        self.optional_time(name, |row| Some(cell(row)))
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
pub fn aggregate<T: Clone, G: Borrow<[T]>>(
    groups: impl Iterator<Item = G>,
    table: impl Fn(&[T], &[&str]) -> Result<DataFrame>,
    labels: &[&str],
    figures: Vec<Expr>,
) -> Result<DataFrame> {
    let inputs =
        Vec::from_iter(figures.iter().flat_map(|figure| figure.clone().meta().root_names()));
    let inputs = Vec::from_iter(inputs.iter().map(|name| name.as_str()));
    let aggregated = |groups: &[G]| {
        let mut keys = Vec::new();
        for (key, group) in (0..).zip(groups) {
            keys.resize(keys.len() + group.borrow().len(), key);
        }
        let mut frame = match groups {
            [rows] => table(rows.borrow(), &inputs)?,
            _ => table(&groups.concat(), &inputs)?,
        };
        let keys =
            UInt32Chunked::from_vec("key".into(), keys).with_sorted_flag(IsSorted::Ascending);
        frame.with_column(keys.into_column())?;
        Result::Ok(frame.lazy().group_by_stable(["key"]).agg(&figures).collect()?.drop("key")?)
    };
    let (mut sums, mut firsts, mut some, mut rows) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for group in groups {
        let Some(first) = group.borrow().first() else { continue };
        if rows > 0 && rows + group.borrow().len() > ROWS_AT_ONCE {
            sums.push(aggregated(&std::mem::take(&mut some))?);
            rows = 0;
        }
        firsts.push(first.clone());
        rows += group.borrow().len();
        some.push(group);
    }
    sums.push(aggregated(&some)?);
    let sums = vstacked(sums)?;
    Ok(sums.hstack(table(&firsts, labels)?.columns())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_has_its_sum_and_its_label_however_many_are_aggregated_at_once() {
        let sizes = [3, ROWS_AT_ONCE - 3, 1, 0, ROWS_AT_ONCE + 1, 2, 5];
        let groups = sizes.map(|size| vec![size; size]);
        let table = |rows: &[usize], wanted: &[&str]| {
            Columns::some(rows, Some(wanted))
                .count("size", |&size| size)
                .count("one", |_| 1)
                .build()
        };
        let sums = |groups: &[Vec<usize>]| {
            let groups = groups.iter().map(Vec::as_slice);
            let frame = aggregate(groups, table, &["size"], vec![col("one").sum()]).unwrap();
            Vec::from_iter(Frame(frame).rows())
        };
        let filled = sizes.iter().filter(|&&size| size > 0);
        assert_eq!(sums(&groups), Vec::from_iter(filled.map(|&size| vec![size; 2])));
        assert!(sums(&[]).is_empty());
    }
}

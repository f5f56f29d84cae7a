//! The table `gpu_samples`: a row for each GPU and moment.

use gpublame_attribution::gpu::{Fleet, Series};
use gpublame_telemetry::Field;
use gpublame_telemetry::throttle::Reason;
use gpublame_telemetry::time::Window;
use gpublame_trace::Name;
use polars::prelude::{DataFrame, Expr, when};

use super::Wanted;
use crate::Result;
use crate::columns::Columns;

#[derive(Clone, Copy)]
pub struct SampleRow<'a> {
    gpu: &'a Name,
    series: &'a Series,
    row: usize,
    /// Its GPU's index in the fleet.
    pub gpu_number: u32,
}

impl SampleRow<'_> {
    pub fn time_ns(&self) -> i64 {
        self.series.times[self.row]
    }

    fn get(&self, field: Field) -> Option<f64> {
        self.series.get(self.row, field)
    }
}

/// The rows in a window, by GPU and then by time.
pub fn sample_rows(fleet: &Fleet, window: Window) -> Vec<SampleRow<'_>> {
    sample_rows_of(fleet, window, |_| true)
}

/// The same for some of the GPUs.
pub fn sample_rows_of(
    fleet: &Fleet,
    window: Window,
    is_wanted: impl Fn(&str) -> bool,
) -> Vec<SampleRow<'_>> {
    let gpus = (0..).zip(&fleet.gpus).filter(|(_, (gpu, _))| is_wanted(gpu));
    gpus.flat_map(|(gpu_number, (gpu, series))| {
        series.between(window).map(move |row| SampleRow { gpu, series, row, gpu_number })
    })
    .collect()
}

/// The columns with a reason's bit, as 0 or 1, and with the share by which its counter grew.
pub fn throttle_columns(reason: Reason) -> [String; 2] {
    ["bit", "counter"].map(|source| format!("{reason:?}_{source}").to_lowercase())
}

/// The larger of two numbers, or the one that is not null. As in [`Reason::share`], a GPU is throttled for
/// the larger of the shares that its bit and its counter give.
pub fn larger(a: Expr, b: Expr) -> Expr {
    when(a.clone().gt(b.clone()).or(b.clone().is_null())).then(a).otherwise(b)
}

pub fn samples(rows: &[SampleRow], wanted: Wanted) -> Result<DataFrame> {
    let mut columns = Columns::some(rows, wanted)
        .time("time", SampleRow::time_ns)
        .label("gpu", |r| Some(r.gpu))
        .label("host", |r| r.series.identity.id.host.as_deref())
        .integer("gpu_index", |r| r.series.identity.id.index.map(i64::from))
        .label("card", |r| r.series.identity.card.as_deref())
        .label("pod", |r| if let [only] = r.series.pods(r.row) { Some(only) } else { None });
    for field in Field::ALL {
        columns = match field.is_integer() {
            true => columns.integer(field.column(), |r| r.get(field).map(|value| value as i64)),
            false => columns.real(field.column(), |r| r.get(field)),
        };
    }
    columns = columns.internal();
    for reason in Reason::ALL {
        let ([bit, counter], has_bit) =
            (throttle_columns(reason), |bits: f64| bits as u32 & reason.bits() != 0);
        columns = columns.real(&bit, |r| r.get(Field::ThrottleReasons).map(has_bit).map(f64::from));
        columns = columns.real(&counter, |r| r.series.counter_share(r.row, reason));
    }
    columns.build()
}

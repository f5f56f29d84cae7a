//! What the fuzz targets share.

use gpublame_telemetry::Batch;
use gpublame_trace::Query;
use gpublame_watch::{Health, Rules, SETTLE_NS, Watch};

/// 2026-03-10T09:00:00Z.
pub const NOW_NS: i64 = 1_773_133_200_000_000_000;

/// Whatever a reader lets through must also grow into trees, and pass through the alerts.
pub fn watch(rows: &Batch) {
    if !rows.is_empty() {
        let mut watch = Watch::new(&Query::default(), &Rules::default(), SETTLE_NS);
        watch.add(&rows.spans, &rows.samples, NOW_NS);
        watch.finish(NOW_NS + SETTLE_NS);
        assert!(watch.metrics(&Health::default()).ends_with("# EOF\n"));
    }
}

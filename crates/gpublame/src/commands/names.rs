//! The screen for people's names, as a new writer starts with it.

use gpublame_store::Store;
use gpublame_telemetry::recurrence::NameScreen;
use gpublame_telemetry::time::Time;

use crate::config::Config;

/// Earlier hours are read until there are this many spans, which hold every usual operation many times.
const ENOUGH_SPANS: usize = 5000;

/// A screen that knows what recurs in the store. If that cannot be read, it learns from what comes.
pub fn screen(store: &Store, config: &Config) -> NameScreen {
    let screen = NameScreen::new(&config.attributes, config.span_names());
    let Ok(snapshot) = store.snapshot() else { return screen };
    let mut spans = Vec::new();
    for sample in
        gpublame_watch::spans_to_learn_from(&snapshot, Time::now().0).map_while(Result::ok)
    {
        spans.extend(sample);
        if spans.len() >= ENOUGH_SPANS {
            break;
        }
    }
    screen.learn(&spans);
    screen
}

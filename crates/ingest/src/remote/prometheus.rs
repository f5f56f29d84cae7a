//! DCGM's series from Prometheus, or from anything that has its query API.
//!
//! A range selector in an instant query gives the samples as they were scraped. A range query would
//! give them resampled, repeated across gaps, and capped at 11,000 a series.

use gpublame_telemetry::time::{MILLISECOND, SECOND, Window};

use super::{Fetch, Stop, paging};
use crate::document;

/// The fields that are stored, and none of the exporter's others.
const NAMES: &str = "DCGM_FI_(DEV_(GPU_UTIL|MEM_COPY_UTIL|FB_|GPU_TEMP|SLOWDOWN_TEMP|POWER_|BOARD_POWER|ENFORCED_POWER\
                     |SM_CLOCK|MAX_SM_CLOCK|CLOCK_THROTTLE|CLOCKS_EVENT|THERMAL_VIOLATION|XID_ERRORS)\
                     |PROF_(GR_ENGINE_ACTIVE|SM_OCCUPANCY)).*";

pub(super) fn fetch<E>(fetch: &mut Fetch<E>, window: Window) -> Result<(), Stop<E>> {
    let mut pending: Vec<Window> = paging::hours(window).rev().collect();
    while let Some(stretch) = pending.pop() {
        // Prometheus 3 leaves out the start of a range and Prometheus 2 does not, so it is a little
        // longer than the stretch. A sample that comes twice counts once.
        let last_ms = (stretch.until - 1) / MILLISECOND;
        let query =
            format!("{{__name__=~\"{NAMES}\"}}[{}ms]", last_ms - stretch.since / MILLISECOND + 1);
        let time = format!("{}.{:03}", last_ms / 1000, last_ms % 1000);
        match fetch.server.get("/api/v1/query", &[("query", query), ("time", time)]) {
            Ok(body) => {
                document::read(&body, &mut fetch.rows)
                    .map_err(|error| format!("its answer cannot be read: {error}"))?;
                if let Some(warning) = partial(&body) {
                    return Err(
                        format!("it warns that its answer may be partial: {warning}").into()
                    );
                }
            }
            Err(refused) => {
                let too_much =
                    matches!(refused.status.map(|status| status.as_u16()), Some(413 | 422));
                let [early, late] =
                    paging::halves(stretch, SECOND).filter(|_| too_much).ok_or(refused.message)?;
                pending.extend([late, early]);
            }
        }
        fetch.hand_over()?;
    }
    Ok(())
}

/// Thanos and remote reads answer with a warning when a part of their data is out of reach.
fn partial(body: &[u8]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Warnings {
        warnings: Vec<String>,
    }
    serde_json::from_slice::<Warnings>(body).ok()?.warnings.into_iter().next()
}

//! The numbers and times in nvidia-smi's CSV, as it writes them and as spreadsheets save them.

use gpublame_telemetry::Field;
use gpublame_telemetry::time::{MILLISECOND, SECOND, nanos, plausible};
use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};

/// Whether the cell says that there is no reading: `[N/A]`, `[Not Supported]` and their like.
pub fn is_blank(cell: &str) -> bool {
    let words = [
        "",
        "-",
        "--",
        "—",
        "n/a",
        "#n/a",
        "na",
        "nan",
        "null",
        "none",
        "err!",
        "not supported",
        "unknown error",
    ];
    (cell.starts_with('[') && cell.ends_with(']'))
        || words.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// Reads `144.97 W`, `144,97`, `23 028 MiB` or `0x20` in the field's unit.
pub fn reading(cell: &str, field: Field, header_unit: Option<&str>) -> Result<f64, String> {
    let bad = || "it is not a number".to_owned();
    if let Some(hex) = cell.strip_prefix("0x").or(cell.strip_prefix("0X")) {
        return u64::from_str_radix(hex, 16).map(|bits| bits as f64).map_err(|_| bad());
    }
    let (digits, unit) =
        cell.split_at(cell.rfind(|c: char| c.is_ascii_digit()).ok_or_else(bad)? + 1);
    let unit = Some(unit.trim()).filter(|unit| !unit.is_empty()).or(header_unit).unwrap_or("");
    let factor = factor(field, &unit.to_lowercase()).ok_or("its unit is unknown here")?;
    Ok(number(digits, factor <= 1.0).ok_or_else(bad)? * factor)
}

fn factor(field: Field, unit: &str) -> Option<f64> {
    use Field::*;
    Some(match (field, unit) {
        (ThermalViolation | PowerViolation, "" | "us") => 1e-6,
        (_, "") | (Util | MemCopyUtil, "%") | (Temp, "c" | "°c") | (Power | PowerLimit, "w") => {
            1.0
        }
        (SmClock | MaxSmClock, "mhz")
        | (VramUsed | VramFree | VramReserved | VramTotal, "mib" | "mb") => 1.0,
        (VramUsed | VramFree | VramReserved | VramTotal, "gib") => 1024.0,
        _ => return None,
    })
}

/// nvidia-smi writes at most two decimals. So in its own units, a lone mark before exactly three
/// digits groups thousands, if no zero stands before it and what follows is not just padding.
pub fn number(text: &str, own_unit: bool) -> Option<f64> {
    let text: String =
        text.chars().filter(|&c| !c.is_whitespace() && c != '\'' && c != '’').collect();
    let Some(last) = text.rfind(['.', ',']) else { return text.parse().ok() };
    let (head, mark, tail) = (&text[..last], &text[last..=last], &text[last + 1..]);
    let repeated = head.contains(mark);
    let alone = !head.contains(['.', ',']);
    let thousands = alone
        && own_unit
        && tail.len() == 3
        && (1..=3).contains(&head.len())
        && !head.starts_with('0');
    let head = head.replace(['.', ','], "");
    if repeated || thousands {
        format!("{head}{tail}").parse().ok()
    } else {
        format!("{head}.{tail}").parse().ok()
    }
}

/// Reads the times of one file.
#[derive(Debug)]
pub struct Clock<'a> {
    pub zone: Option<&'a TimeZone>,
    /// The time of the row before, which tells the two passes through a repeated hour apart.
    pub last: Option<i64>,
}

/// A time could not be read.
pub enum BadTime {
    /// Only this cell is affected.
    Cell(String),
    /// Every time in the file is affected.
    File(String),
}

impl Clock<'_> {
    pub fn read(&mut self, cell: &str) -> Result<i64, BadTime> {
        let time = self.instant(cell)?;
        self.last = Some(time);
        Ok(time)
    }

    fn instant(&self, cell: &str) -> Result<i64, BadTime> {
        let bad = || {
            BadTime::Cell("it is not a date with a time, such as 2026/03/10 08:00:02.484".into())
        };
        if let Ok(number) = cell.parse::<f64>() {
            let read =
                |unit: i64| ((number * (unit as f64 / 1e3)).round() as i64).saturating_mul(1000);
            return [SECOND, MILLISECOND, 1000, 1]
                .map(read)
                .into_iter()
                .find(|&ns| plausible(ns))
                .ok_or_else(bad);
        }
        let (date, time) = cell.split_once([' ', 'T']).ok_or_else(bad)?;
        let date = read_date(date.trim_end_matches(','))?.ok_or_else(bad)?;
        let time = time.trim().replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
        if let Ok(timestamp) = format!("{date}T{time}").parse::<Timestamp>() {
            return Ok(nanos(timestamp));
        }
        let patterns = ["%H:%M:%S%.f", "%I:%M:%S%.f %p"];
        let read = |pattern| Time::strptime(pattern, time.replace(',', ".")).ok();
        let Some(time) = patterns.into_iter().find_map(read) else {
            return Err(match ["%H:%M", "%I:%M %p"].into_iter().find_map(read) {
                Some(_) => BadTime::File(
                    "the time has lost its seconds, as in a spreadsheet; import the original log"
                        .into(),
                ),
                None => bad(),
            });
        };
        let zone = self.zone.ok_or_else(|| {
            BadTime::File("the time has no zone; name the host's with --tz, such as --tz UTC or --tz Europe/Berlin".into())
        })?;
        let local = zone.to_ambiguous_timestamp(date.to_datetime(time));
        let (earlier, later) =
            (nanos(local.earlier().map_err(|_| bad())?), nanos(local.later().map_err(|_| bad())?));
        match (local.offset(), self.last) {
            (AmbiguousOffset::Unambiguous { .. }, _) => Ok(earlier),
            (AmbiguousOffset::Fold { .. }, Some(last)) => {
                Ok(if earlier >= last - 60 * SECOND { earlier } else { later })
            }
            _ => Err(BadTime::File("the time happens twice or never in that zone, because the clocks changed; give --tz as an offset".into())),
        }
    }
}

fn read_date(text: &str) -> Result<Option<Date>, BadTime> {
    let parts: Vec<&str> = text.split(['/', '-', '.']).collect();
    let numbers: Option<Vec<i16>> = parts.iter().map(|part| part.parse().ok()).collect();
    let Some(&[a, b, c]) = numbers.as_deref() else { return Ok(None) };
    let date = |year, month: i16, day: i16| {
        Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()
    };
    if parts[0].len() == 4 {
        return Ok(date(a, b, c));
    }
    if parts[2].len() != 4 {
        return Ok(None);
    }
    match (date(c, b, a), date(c, a, b)) {
        // Nobody writes the month first with dots.
        (day_first, _) if text.contains('.') => Ok(day_first),
        (Some(one), Some(other)) if one != other => Err(BadTime::File(format!(
            "the date could be {one} or {other}; save the dates with the year first"
        ))),
        (one, other) => Ok(one.or(other)),
    }
}

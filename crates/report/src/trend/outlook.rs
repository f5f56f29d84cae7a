//! Where the peak is heading, from the typical days.

use gpublame_analysis::plan::{Growth, times};
use jiff::civil::Date;
use serde::Serialize;

use super::Day;

/// A forecast from a plan that is older than this is stale.
const STALE_DAYS: i32 = 2;

/// Where the peak is heading.
#[derive(Debug, Default, Serialize)]
#[allow(missing_docs)]
pub struct Outlook {
    pub sentence: String,
    pub growth_a_week: Option<f64>,
    pub headroom_used_up_on: Option<Date>,
    /// The range that holds that date four times in five.
    pub headroom_used_up_between: [Option<Date>; 2],
    #[serde(skip)]
    pub(super) growth: Option<Growth>,
    /// The verifications a second that the cluster holds, by the newest typical day's plan.
    #[serde(skip)]
    pub(super) capacity: Option<f64>,
}

impl Outlook {
    /// `days` are in order.
    pub fn of(days: &[Day]) -> Outlook {
        let peaks = Vec::from_iter(days.iter().filter_map(|day| Some((day.date, day.peak()?))));
        let growth = Growth::of(&peaks);
        let mut typical = days
            .iter()
            .filter(|day| growth.as_ref().is_none_or(|own| !own.odd.contains(&day.date)));
        let planned = typical.rfind(|day| day.is_beyond_gpus() || day.capacity().is_some());
        let Some((planned, newest)) = planned.zip(days.last()) else {
            let sentence =
                "No day has a capacity plan whose back-test holds, so there is no forecast.".into();
            return Outlook { sentence, ..Outlook::default() };
        };
        let mut outlook = Outlook { growth, capacity: planned.capacity(), ..Outlook::default() };
        outlook.sentence = outlook.after(planned);
        if planned.fleet_is_guessed {
            outlook.sentence += " The fleet is a guess; state it under [fleet] in the config.";
        }
        let age = (newest.date - planned.date).get_days();
        if age > STALE_DAYS {
            outlook.sentence += &format!(" This is stale: the last {age} days have no plan.");
        }
        outlook
    }

    /// Fills in the dates, and gives the sentence.
    fn after(&mut self, planned: &Day) -> String {
        let date = planned.date;
        let Some((capacity, headroom)) = self.capacity.zip(planned.headroom) else {
            return format!(
                "On {date} the objective would have been missed at any load. That is not a capacity problem: a stage must get faster."
            );
        };
        let model =
            planned.first_to_give_out.as_ref().map(|model| format!("; {model} gives out first"));
        let model = model.unwrap_or_default();
        if headroom < 1.0 {
            self.headroom_used_up_on = Some(date);
            return format!("There was no headroom on {date}{model}.");
        }
        let standing = format!("The cluster holds {} the peak of {date}{model}.", times(headroom));
        let Some(growth) = &self.growth else {
            return format!("{standing} A forecast needs {} days.", Growth::LEAST_DAYS);
        };
        self.growth_a_week = growth.a_week();
        let [earliest, end, latest] =
            growth.a_week().map(|_| growth.reaches(capacity)).unwrap_or_default();
        self.headroom_used_up_on = end;
        self.headroom_used_up_between = [earliest, latest];
        format!("{} {standing}", growth.sentence(Some(capacity)))
    }
}

#[cfg(test)]
mod tests {
    use jiff::ToSpan;

    use super::*;

    /// Days from 1 March with these peaks, on a cluster that holds 20 a second.
    fn outlook(peaks: impl Iterator<Item = f64>) -> Outlook {
        let day = |(date, peak): (Date, f64)| {
            let known = serde_json::json!({
                "format": 1, "date": date, "verdict": "", "budget_ms": 8000.0, "verifications": 1, "breaches": 0, "inputs": "",
                "peak_verifications_a_second": peak, "headroom": 20.0 / peak,
            });
            serde_json::from_value(known).unwrap()
        };
        Outlook::of(
            &Date::constant(2026, 3, 1).series(1.day()).zip(peaks).map(day).collect::<Vec<Day>>(),
        )
    }

    #[test]
    fn growth_gives_the_date_and_noise_gives_none() {
        let doubling = outlook((0..14).map(|n| 10.0 * 2f64.powf(f64::from(n) / 29.5)));
        assert_eq!(doubling.headroom_used_up_on, Some(Date::constant(2026, 3, 31)));
        let weekly = outlook((0..28).map(|n| if n % 7 < 2 { 6.0 } else { 10.0 }));
        assert!(weekly.headroom_used_up_on.is_none() && weekly.sentence.contains("not growing"));
        assert!(outlook([10.0, 15.0].into_iter()).sentence.contains("needs 5 days"));
        assert!(outlook([25.0].into_iter()).sentence.contains("no headroom"));
    }

    #[test]
    fn an_odd_day_is_named_and_moves_no_forecast() {
        let growing = |n: i32| 10.0 * 2f64.powf(f64::from(n) / 29.5);
        for odd in [25.0, 2.0] {
            let found = outlook((0..6).map(growing).chain([odd]));
            assert_eq!(found.headroom_used_up_on, Some(Date::constant(2026, 3, 31)));
            assert!(found.sentence.contains("unusual: 2026-03-07"), "{}", found.sentence);
        }
    }

    #[test]
    fn days_without_data_make_a_forecast_stale_and_do_not_move_its_date() {
        let found = outlook(
            (0..32).map(|n| if n < 14 { 10.0 * 2f64.powf(f64::from(n) / 29.5) } else { 0.0 }),
        );
        assert_eq!(found.headroom_used_up_on, Some(Date::constant(2026, 3, 31)));
        assert!(found.sentence.contains("stale"), "{}", found.sentence);
    }

    #[test]
    fn a_budget_that_no_load_holds_is_no_headroom_of_0() {
        for stored in [r#""headroom": 0.0"#, r#""headroom": null, "not_a_capacity_problem": true"#]
        {
            let day = format!(
                r#"{{"format": 1, "date": "2026-03-01", "verdict": "", "budget_ms": 8000.0, "verifications": 1,
                "breaches": 1, "inputs": "", "peak_verifications_a_second": 2.0, {stored}}}"#
            );
            let day: Day = serde_json::from_str(&day).unwrap();
            assert_eq!(
                (day.capacity(), &*day.headroom_in_words()),
                (None, "not a capacity problem")
            );
            let outlook = Outlook::of(&[day]);
            assert!(outlook.sentence.contains("not a capacity problem"));
            assert_eq!(outlook.headroom_used_up_on, None);
        }
    }
}

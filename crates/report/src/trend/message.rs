//! The morning's message: whether each objective held, and then the news. A healthy day is one line.

use gpublame_telemetry::stats::median;
use gpublame_telemetry::text::{count, counted, exact_millis, percent};
use jiff::civil::Date;

use super::{Day, Month, Outlook, folder_of};
use crate::incidents::file_stem;

/// A message has so many items of news, shared among its objectives, and each objective has room for two.
const ITEMS: usize = 6;
const LEAST_ITEMS: usize = 2;
/// The end of the headroom is news once it is this near.
const HEADROOM_DAYS: i32 = 30;
/// A day has too little data if it has less than this share of the hours that a day usually has.
const USUAL_HOURS: f64 = 0.75;

/// One line of a [`Message`].
#[derive(Debug, Clone)]
pub struct MessageLine {
    /// What it says.
    pub text: String,
    /// Its page, from the folder of the trend page.
    pub page: Option<String>,
    /// It says how an objective stood, and the lines after it say why.
    pub is_heading: bool,
}

/// What the terminal, the webhook and the top of the day's page say.
#[derive(Debug, Clone, Default)]
pub struct Message {
    /// Its lines.
    pub lines: Vec<MessageLine>,
}

fn standing(day: &Day) -> String {
    let (Some(objective), 1..) = (day.objective, day.verifications) else {
        return day.verdict.clone();
    };
    let target = format!("{} within {}", percent(objective), exact_millis(day.budget_ms));
    let held = match day.held() {
        Some(true) => "held",
        Some(false) => "was missed",
        None => "may or may not have held",
    };
    let all = counted(day.verifications, "verification");
    match day.missed() {
        0 => format!("{target} {held}: none of {all} was late or failed."),
        missed => format!(
            "{target} {held}: {} of {all} ({}) {} late or failed.",
            count(missed),
            percent(day.missed_share()),
            if missed == 1 { "was" } else { "were" }
        ),
    }
}

fn missing_hours(day: &Day, days: &[Day]) -> Option<String> {
    let earlier = days.iter().filter(|own| own.date < day.date && own.verifications > 0);
    let usual = median(earlier.rev().take(7).filter_map(|own| Some(own.hours_with_data? as f64)))?;
    let hours =
        day.hours_with_data.filter(|&hours| hours > 0 && (hours as f64) < USUAL_HOURS * usual)?;
    Some(format!(
        "Only {} had verifications, against {usual:.0} on the days before.",
        counted(hours, "hour")
    ))
}

impl Message {
    /// The message on a date. `all` are the days of all traffic, and `named` those of each named objective,
    /// all in order. `name` is that of the objective that `all` are of.
    pub fn of(
        date: Date,
        name: Option<&str>,
        all: &[Day],
        named: &[(String, Vec<Day>)],
    ) -> Message {
        let mut message = Message::default();
        let room = (ITEMS / (1 + named.len())).max(LEAST_ITEMS);
        message.add(date, name, "", all, room);
        for (name, days) in named {
            message.add(date, Some(name), &format!("{}/", folder_of(name)), days, room);
        }
        let outlook = Outlook::of(&all[..all.partition_point(|day| day.date <= date)]);
        let is_near = |end: Date| (0..=HEADROOM_DAYS).contains(&(end - date).get_days());
        if outlook.headroom_used_up_on.is_some_and(is_near) {
            let page = Some("index.html".into());
            message.lines.push(MessageLine { text: outlook.sentence, page, is_heading: true });
        }
        message
    }

    fn add(&mut self, date: Date, name: Option<&str>, folder: &str, days: &[Day], room: usize) {
        let Some(day) = days.iter().find(|day| day.date == date) else { return };
        let name = name.map(|name| format!(", {name}")).unwrap_or_default();
        let month = Month::through(date, days).map(|month| format!(" {}", month.sentence()));
        let mut heading = format!("{date}{name}: {}{}", standing(day), month.unwrap_or_default());
        heading.extend(
            day.doubt.iter().cloned().chain(missing_hours(day, days)).map(|it| format!(" {it}")),
        );
        let page = |stem: &str| Some(format!("{folder}{date}/{stem}.html"));
        self.lines.push(MessageLine { text: heading, page: page("index"), is_heading: true });

        // What an earlier objective has told already is not told again.
        let is_told = |text: &str| self.lines.iter().any(|line| line.text.starts_with(text));
        let mut news = Vec::from_iter(day.news.iter().filter(|news| !is_told(&news.text)));
        news.sort_by_key(|news| std::cmp::Reverse(news.size));
        let left_out = news.split_off(news.len().min(room));
        news.sort_by_key(|news| news.status);
        for news in news {
            let next = news.next_step.as_ref().map(|step| format!(" Next: {step}"));
            self.lines.push(MessageLine {
                text: news.text.clone() + &next.unwrap_or_default(),
                page: news.incident.and_then(|number| page(&file_stem(number))),
                is_heading: false,
            });
        }
        if !left_out.is_empty() {
            let size: usize = left_out.iter().map(|news| news.size).sum();
            let text = format!("And {} more, with {} late or failed.", left_out.len(), count(size));
            self.lines.push(MessageLine { text, page: None, is_heading: false });
        }
    }

    /// The addresses of its pages.
    pub fn links(&self, base_url: Option<&str>) -> Vec<String> {
        self.lines
            .iter()
            .filter_map(|line| Some(format!("{}/{}", base_url?, line.page.as_ref()?)))
            .collect()
    }

    /// Its lines as text. With the address of the trend page's folder, each ends with a link to its page.
    pub fn text(&self, base_url: Option<&str>) -> Vec<String> {
        let line = |line: &MessageLine| {
            let link =
                base_url.zip(line.page.as_ref()).map(|(base, page)| format!(" {base}/{page}"));
            let bullet = if line.is_heading { "" } else { "- " };
            format!("{bullet}{}{}", line.text, link.unwrap_or_default())
        };
        self.lines.iter().map(line).collect()
    }
}

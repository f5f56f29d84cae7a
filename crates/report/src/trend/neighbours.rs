//! The links from a day's page to the day before and the day after. The latter comes a night later, so they are filled in afterwards.

use std::path::Path;

use jiff::civil::Date;

use crate::{Error, files};

/// `base.html` has these two. No text from telemetry can, since its `<` is escaped.
const MARKS: [&str; 2] = ["<!--days-->", "<!--/days-->"];

/// Links the overviews of some days, which are in order. One that has been edited stays as it is.
pub fn link_days(dates: &[Date], folder: &Path) -> Result<(), Error> {
    let has_page = |date: &&Date| folder.join(format!("{date}/index.html")).is_file();
    let dates = Vec::from_iter(dates.iter().filter(has_page));
    for (at, date) in dates.iter().enumerate() {
        let before = at.checked_sub(1).map(|at| dates[at]);
        let before =
            before.map(|it| format!(r#"<a href="../{it}/index.html" rel="prev">← {it}</a>"#));
        let after = dates
            .get(at + 1)
            .map(|it| format!(r#"<a href="../{it}/index.html" rel="next">{it} →</a>"#));
        let links = String::from_iter(before.into_iter().chain(after));
        files::revise(&folder.join(date.to_string()), "index.html", |page| {
            let (head, rest) = page.split_once(MARKS[0])?;
            let (old, tail) = rest.split_once(MARKS[1])?;
            (old != links).then(|| [head, MARKS[0], &links, MARKS[1], tail].concat())
        })?;
    }
    Ok(())
}

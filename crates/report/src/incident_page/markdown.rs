//! An incident's page as Markdown, for a ticket. Text from telemetry stays text in it.

use gpublame_telemetry::text::printable;

use super::figures::Comparison;
use super::{IncidentPage, NO_DIFFERENCES};
use crate::views::{Cell, Table};

/// Text that no reader of Markdown takes for markup, a link or a mention.
fn plain(text: &str) -> String {
    let chars = Vec::from_iter(printable(text).chars());
    let is_alphanumeric = |at: usize| chars.get(at).is_some_and(|c| c.is_alphanumeric());
    let escaped = |(at, &c): (usize, &char)| match c {
        '<' => "&lt;".into(),
        '&' => "&amp;".into(),
        '_' if is_alphanumeric(at.wrapping_sub(1)) && is_alphanumeric(at + 1) => c.into(),
        // Tickets find addresses and mentions after they have undone escapes, so a word joiner breaks them up.
        '@' => "@&#8288;".into(),
        ':' if chars.get(at + 1) == Some(&'/') => ":&#8288;".into(),
        '.' if chars[..at].ends_with(&['w'; 3]) => "&#8288;.".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '$' => format!("\\{c}"),
        _ => String::from(c),
    };
    chars.iter().enumerate().map(escaped).collect()
}

/// As in the HTML, what stands between backticks is code.
fn prose(text: &str) -> String {
    let piece = |(at, piece): (usize, &str)| match at % 2 {
        1 if !piece.is_empty() => format!("`{}`", printable(piece)),
        _ => plain(piece),
    };
    text.split('`').enumerate().map(piece).collect()
}

fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let cell = |cell: &Cell| match cell.is_bad {
        true => format!("**{}**", plain(&cell.text)),
        false => plain(&cell.text),
    };
    let side = |column| if column < table.first_figure { "---" } else { "--:" }.to_string();
    let head = [
        table.header.iter().map(|name| plain(name)).collect(),
        (0..table.header.len()).map(side).collect(),
    ];
    let rows = table.rows.iter().map(|row| row.iter().map(cell).collect());
    Vec::from_iter(head.into_iter().chain(rows).map(line)).join("\n")
}

fn comparison(heading: &str, comparison: &Comparison) -> Vec<String> {
    let mut blocks = vec![format!("## {}", plain(heading))];
    if !comparison.table.rows.is_empty() {
        blocks.push(super::figures::AROUND_AND_DURING.into());
        blocks.push(table(&comparison.table));
    }
    for chart in &comparison.charts {
        let unknown = chart.blank.as_ref().filter(|blank| blank.is_unknown);
        blocks.extend(
            unknown.map(|blank| format!("{}: unknown. {}", chart.title, prose(&blank.text))),
        );
    }
    blocks
}

impl IncidentPage<'_> {
    pub fn markdown(&self) -> String {
        let incident = self.incident;
        let mut blocks = vec![
            format!("# Incident {}: {}", incident.number, plain(&incident.title())),
            plain(&self.when)
                + if self.frame.context.is_simulated { ". The data is simulated." } else { "" },
            plain(&self.story),
            format!("**Evidence, from a typical one:** {}", prose(&incident.evidence)),
            format!("**Next step:** {}", prose(&incident.next_step)),
        ];
        let tiles = self.tiles.iter().map(|tile| {
            let note = Some(&tile.note).filter(|note| !note.is_empty());
            let note = note.map(|note| format!(" ({})", plain(note))).unwrap_or_default();
            format!("- {}: {}{note}", tile.label, tile.value)
        });
        blocks.push(Vec::from_iter(tiles).join("\n"));
        let warnings = &self.frame.findings.warnings;
        blocks.extend(warnings.iter().map(|warning| format!("> Warning: {}", prose(warning))));
        blocks.extend((!self.measurements.rows.is_empty()).then(|| table(&self.measurements)));
        blocks.extend(comparison(&self.peers_heading(), &self.peers));
        blocks.extend(self.gpus.iter().flat_map(|gpus| comparison("The GPUs' evidence", gpus)));
        blocks.push("## What set its verifications apart".into());
        let has_none = self.differences.rows.is_empty();
        blocks.push(if has_none { prose(NO_DIFFERENCES) } else { table(&self.differences) });
        for (heading, own) in
            [("What came with it", &self.consequences), ("Alerts", &self.alerts.0)]
        {
            if !own.rows.is_empty() {
                blocks.extend([format!("## {heading}"), table(own)]);
            }
        }
        let traces = self.waterfalls.iter().map(|own| {
            // The address is the user's own setting, and only its brackets could end the link early.
            let id = own.link.as_ref().map_or(format!("`{}`", own.trace_id), |link| {
                format!("[`{}`](<{}>)", own.trace_id, link.replace('<', "%3C").replace('>', "%3E"))
            });
            format!("- {}, {id}. {}", plain(&own.title), prose(own.evidence))
        });
        blocks.extend(["## Traces".into(), Vec::from_iter(traces).join("\n")]);
        // Every line of the block begins with a word of ours, so none can close it.
        let commands =
            self.commands.iter().map(|(what, it)| format!("# {what}\n{}", printable(it)));
        blocks.extend([
            "## See it again".into(),
            format!("```sh\n{}\n```", Vec::from_iter(commands).join("\n")),
        ]);
        let notice = "The next report to this folder replaces it, unless it has been edited. -->";
        format!("{}\n\n{} {notice}", blocks.join("\n\n"), crate::files::MARKDOWN_MARK)
    }
}

#[cfg(test)]
mod tests {
    use super::{plain, prose};

    #[test]
    fn names_cannot_become_markup() {
        assert_eq!(plain("fetch_media on gpu-1/0: 4.7 s"), "fetch_media on gpu-1/0: 4.7 s");
        assert_eq!(plain("![a](b)|<i>_x_\n# y"), r"!\[a\](b)\|&lt;i>\_x\_\\n\# y");
        assert_eq!(plain("@all http://x"), "@&#8288;all http:&#8288;//x");
        assert_eq!(prose("`GET /{id}` took *long* `<b>"), r"`GET /{id}` took \*long\* `<b>`");
    }
}

//! The body that each kind of webhook takes. Text from telemetry mentions nobody in it, and is no link in Slack or Teams.

use gpublame_telemetry::text::{clip, printable};
use reqwest::Url;
use serde::Deserialize;
use serde_json::{Value, json};

/// The most text in one message. Slack and Google Chat take about 4,000 characters.
pub(super) const MAX_TEXT_BYTES: usize = 3600;
/// An alert has at most five lines and a link, which then fit into a message.
const MAX_LINE_BYTES: usize = MAX_TEXT_BYTES / 6;

/// What kind of program a webhook belongs to.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// Anything that takes Alertmanager's webhooks, or a `text`.
    Alertmanager,
    /// An incoming webhook of Slack.
    Slack,
    /// A workflow or a connector of Microsoft Teams.
    Teams,
    /// A space of Google Chat.
    GoogleChat,
}

/// Escapes the brackets of a chat program's links and mentions.
fn chat_text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn slack_line((words, link): &(String, Option<&str>)) -> String {
    chat_text(words) + &link.map(|link| format!("<{}>", chat_text(link))).unwrap_or_default()
}

fn teams_block((words, link): &(String, Option<&str>)) -> Value {
    let link = link.map(|url| json!({"type": "TextRun", "text": url, "selectAction": {"type": "Action.OpenUrl", "url": url}}));
    let inlines =
        Vec::from_iter([json!({"type": "TextRun", "text": words})].into_iter().chain(link));
    json!({"type": "RichTextBlock", "inlines": inlines})
}

impl Format {
    /// The paths of Teams and Google Chat are distinct enough to be known behind a proxy too.
    pub(super) fn of(url: &Url) -> Format {
        let (host, path) = (url.host_str().unwrap_or_default(), url.path());
        if ["hooks.slack.com", "hooks.slack-gov.com"].contains(&host) {
            Format::Slack
        } else if path.contains("/v1/spaces/") && path.ends_with("/messages") {
            Format::GoogleChat
        } else if path.contains("/triggers/manual/paths/invoke") || path.contains("/webhookb2/") {
            Format::Teams
        } else {
            Format::Alertmanager
        }
    }

    /// `links` are our own addresses. A line that ends in one keeps it whole, and it can be followed.
    pub(super) fn body(self, lines: &[String], links: &[&str], mut fields: Value) -> Value {
        let parts = Vec::from_iter(lines.iter().map(|line| {
            let own = links.iter().find_map(|&link| Some((line.strip_suffix(link)?, Some(link))));
            let (words, link) = own.unwrap_or((line, None));
            (clip(&printable(words), MAX_LINE_BYTES).to_owned(), link)
        }));
        let lines = Vec::from_iter(
            parts.iter().map(|(words, link)| format!("{words}{}", link.unwrap_or_default())),
        );
        let text = lines.join("\n");
        fields["text"] = chat_text(&text).into();
        match self {
            Format::Alertmanager => fields,
            // By default it formats the text, and links bare addresses and domains.
            Format::Slack => json!({
                "text": Vec::from_iter(parts.iter().map(slack_line)).join("\n"), "mrkdwn": false, "parse": "none", "unfurl_links": false, "unfurl_media": false,
            }),
            // It refuses unknown fields, and has no escape for the brackets of a mention.
            Format::GoogleChat => json!({"text": text.replace('<', "‹").replace('>', "›")}),
            // The fields stay beside the card, for a flow that reads them. A run of text is not Markdown.
            Format::Teams => {
                fields["type"] = "message".into();
                fields["attachments"] = json!([{
                    "contentType": "application/vnd.microsoft.card.adaptive",
                    "contentUrl": null,
                    "content": {
                        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
                        "type": "AdaptiveCard",
                        "version": "1.2",
                        "msteams": {"width": "Full"},
                        "body": Vec::from_iter(parts.iter().map(teams_block)),
                    },
                }]);
                fields
            }
        }
    }
}

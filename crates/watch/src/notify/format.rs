//! The body that each kind of webhook takes. Text from telemetry mentions nobody in it, and is no link in Slack or Teams.

use gpublame_telemetry::text::{clip, printable};
use reqwest::Url;
use serde::Deserialize;
use serde_json::{Value, json};

/// The most text in one message. Slack and Google Chat take about 4,000 characters.
pub(super) const MAX_TEXT_BYTES: usize = 3600;
/// An alert has at most five lines, which then fit into a message.
const MAX_LINE_BYTES: usize = MAX_TEXT_BYTES / 5;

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

    pub(super) fn body(self, lines: &[String], mut fields: Value) -> Value {
        let lines = Vec::from_iter(
            lines.iter().map(|line| clip(&printable(line), MAX_LINE_BYTES).to_owned()),
        );
        let text = lines.join("\n");
        fields["text"] = chat_text(&text).into();
        match self {
            Format::Alertmanager => fields,
            // By default it formats the text, and links bare addresses and domains.
            Format::Slack => json!({
                "text": fields["text"], "mrkdwn": false, "parse": "none", "unfurl_links": false, "unfurl_media": false,
            }),
            // It refuses unknown fields, and has no escape for the brackets of a mention.
            Format::GoogleChat => json!({"text": text.replace('<', "‹").replace('>', "›")}),
            // The fields stay beside the card, for a flow that reads them. A run of text is not Markdown.
            Format::Teams => {
                let block = |line| json!({"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]});
                fields["type"] = "message".into();
                fields["attachments"] = json!([{
                    "contentType": "application/vnd.microsoft.card.adaptive",
                    "contentUrl": null,
                    "content": {
                        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
                        "type": "AdaptiveCard",
                        "version": "1.2",
                        "msteams": {"width": "Full"},
                        "body": Vec::from_iter(lines.iter().map(block)),
                    },
                }]);
                fields
            }
        }
    }
}

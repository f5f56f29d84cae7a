use super::*;
use crate::time::SECOND;

fn screen() -> NameScreen {
    NameScreen::new(&AttributeSettings::default(), ["Zugriff auf Akte".to_owned()])
}

/// A trace of one span for each name, a second apart, numbered from `first`.
fn traces(first: u64, names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Span> {
    let span = |(n, name): (u64, &str)| Span {
        trace_id: TraceId(n.into()),
        start_ns: n as i64 * SECOND,
        name: name.into(),
        service: "gateway".into(),
        attributes: "{}".into(),
        ..Span::default()
    };
    (first..).zip(names).map(|(n, name)| span((n, name.as_ref()))).collect()
}

fn stored(screen: &NameScreen, mut spans: Vec<Span>) -> Vec<String> {
    screen.apply(&mut spans);
    spans.iter().map(|span| span.name.to_string()).collect()
}

fn experienced() -> NameScreen {
    let screen = screen();
    screen.learn(&traces(9000, ["verify"; MANY]));
    screen
}

#[test]
fn a_persons_name_goes_from_the_very_first_trace() {
    for (name, masked) in [
        ("GET /cases/tom.bell/status", "GET /cases/{id}/status"),
        ("GET /u/tombell", "GET /u/{id}"),
        ("match query=Una Stone", "match query={id}"),
        ("Una Stone", "{id}"),
        ("verify Okafor", "verify {id}"),
        ("verify una.stone", "verify {id}"),
        ("scan_Li_Wei.pdf", "scan_{id}.pdf"),
        ("GET session:zoë", "GET session:{id}"),
        ("screen 王伟", "screen {id}"),
    ] {
        assert_eq!(stored(&screen(), traces(1, [name])), [masked]);
        assert_eq!(stored(&experienced(), traces(1, [name])), [masked]);
    }
}

#[test]
fn a_few_traces_keep_what_looks_like_code_and_what_the_config_names() {
    let names = [
        "FindNearest",
        "shop.CartService/GetBasket",
        "GET /quotes/{quote_ref}",
        "run/jobs.tally",
        "Zugriff auf Akte",
    ];
    assert_eq!(stored(&screen(), traces(1, names)), names);
}

#[test]
fn an_operation_stays_once_it_has_recurred_and_in_a_batch_from_its_first_trace() {
    let name = "POST /prüfung";
    assert_eq!(stored(&experienced(), traces(1, [name; SEVERAL])), [name; SEVERAL]);
    let screen = experienced();
    let one_by_one = [1, 1, 2, 3, 4, 5, 6].map(|n| stored(&screen, traces(n, [name]))[0] == name);
    assert_eq!(one_by_one, [false, false, false, false, false, true, true]);
}

#[test]
fn a_route_keeps_its_own_words_around_names_that_vary_or_are_polled() {
    let person = |n: u8| format!("ann{}x.bell", char::from(b'a' + n));
    let polls = (0..240).map(|n| format!("GET /akte/{}/abgleich", person(n / 10)));
    assert_eq!(stored(&screen(), traces(1, polls)), ["GET /akte/{id}/abgleich"; 240]);
}

#[test]
fn a_short_recording_keeps_its_many_tables_and_methods() {
    let name = |n: u32| match char::from(b'a' + (n % 25) as u8) {
        letter if n.is_multiple_of(2) => format!("SELECT shop.zu{letter}"),
        letter => format!("/orders/zu{letter}list"),
    };
    let mut spans = traces(1, (0..1000).map(name));
    spans.iter_mut().for_each(|span| span.start_ns /= 20);
    assert_eq!(stored(&screen(), spans), Vec::from_iter((0..1000).map(name)));
}

#[test]
fn a_parameter_stays_if_it_lasts_and_one_persons_polling_does_not() {
    let names = (0..900).map(|n| match n {
        100..160 => "GET /cases/tom.bell",
        200..260 => "GET /status/una.stone",
        _ if n % 10 == 0 => "POST /engines/kestrel",
        _ => "verify",
    });
    let stored = stored(&screen(), traces(1, names));
    assert_eq!(
        [&stored[0], &stored[101], &stored[201]],
        ["POST /engines/kestrel", "GET /cases/{id}", "GET /status/{id}"]
    );
}

#[test]
fn hosts_and_routes_are_screened_and_the_rest_of_the_attributes_stay() {
    let mut spans = traces(1, ["GET kestrel"; 6]);
    for (span, person) in spans.iter_mut().zip(["ann-bell", "tom", "una", "li", "zoe", "kim"]) {
        span.attributes = format!(
            r#"{{"server.address":"{person}.acmepay.com","url.template":"/{person}/selfie","gpublame.keys":"k=1"}}"#
        )
        .into();
    }
    let mut own = traces(7, ["infer Merlin"]);
    own[0].attributes = r#"{"kyc.model":"Merlin","server.address":"10.0.0.7"}"#.into();
    spans.extend(own.clone());
    experienced().apply(&mut spans);
    let masked = r#"{"server.address":"{id}.acmepay.com","url.template":"/{id}/selfie","gpublame.keys":"k=1"}"#;
    assert!(spans[..6].iter().all(|span| &*span.attributes == masked), "{spans:?}");
    assert_eq!(spans[6], own[0]);
}

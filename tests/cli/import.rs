//! Trace files of every layout, and what is said of bad ones.

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1 as otlp;
use prost::Message;
use serde_json::json;

use crate::support::*;

const SPANS: &str = "select span_id, parent_span_id, name, duration_ms from spans order by span_id";
const TWO: [&str; 2] =
    ["0000000000000001,,verify,900.0", "0000000000000002,0000000000000001,ocr,500.0"];

fn two() -> [Span; 2] {
    [span(7, 1, 0, "verify", 0, 900), span(7, 2, 1, "ocr", 100, 500)]
}

/// A request of one span of trace 7, as protobuf.
pub fn message(id: u64, name: &str, start_ms: i64, ms: i64) -> ExportTraceServiceRequest {
    let nanos = |ms: i64| (T0_MS + ms) as u64 * 1_000_000;
    let span = otlp::Span {
        trace_id: 7u128.to_be_bytes().into(),
        span_id: id.to_be_bytes().into(),
        parent_span_id: (id - 1).to_be_bytes().into(),
        name: name.into(),
        start_time_unix_nano: nanos(start_ms),
        end_time_unix_nano: nanos(start_ms + ms),
        ..Default::default()
    };
    let scope_spans = vec![otlp::ScopeSpans { spans: vec![span], ..Default::default() }];
    ExportTraceServiceRequest {
        resource_spans: vec![otlp::ResourceSpans { scope_spans, ..Default::default() }],
    }
}

fn framed(records: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    records
        .into_iter()
        .flat_map(|record| [(record.len() as u32).to_be_bytes().into(), record].concat())
        .collect()
}

fn zstd(bytes: Vec<u8>) -> Vec<u8> {
    zstd::encode_all(bytes.as_slice(), 1).unwrap()
}

#[test]
fn every_layout_of_the_file_exporter_and_every_way_of_saving_gives_the_same_spans() {
    let text = lines(&two());
    let json = two().map(|span| span.request().into_bytes());
    let proto =
        [message(1, "verify", 0, 900), message(2, "ocr", 100, 500)].map(|m| m.encode_to_vec());
    let pretty =
        |span: Span| format!("{:#}\n", span.request().parse::<serde_json::Value>().unwrap());
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files = [
        gzip(text.as_bytes()),
        zstd(text.clone().into()),
        framed(json.map(zstd)),
        framed(proto.clone()),
        framed(proto.clone().map(zstd)),
        zstd(framed(proto)),
        two().map(pretty).concat().into(),
        utf16,
        format!("\u{feff}Traces of Tuesday\n\n{text}").replace('\n', "\r\n").into(),
    ];
    for (at, file) in files.into_iter().enumerate() {
        let sandbox = Sandbox::new();
        sandbox.import(file, "").says(0, &["stored 2 spans"]);
        assert_eq!(sandbox.sql(SPANS), TWO, "file {at}");
    }
}

#[test]
fn a_torn_last_record_is_reported_and_the_whole_ones_are_kept() {
    for mut file in
        [lines(&two()).into_bytes(), framed(two().map(|span| zstd(span.request().into())))]
    {
        file.truncate(file.len() - 9);
        let sandbox = Sandbox::new();
        sandbox.import(file, "").says(0, &["2: the last record is cut short", "stored 1 span"]);
        assert_eq!(sandbox.sql(SPANS), TWO[..1]);
    }
}

#[test]
fn a_bad_line_is_named_and_costs_only_itself() {
    let ([root, child], sandbox) = (two(), Sandbox::new());
    let file = format!("{}\n{{\"resourceSpans\": oops}}\n{}\n", root.request(), child.request());
    sandbox
        .import(file, "")
        .says(1, &["input, line 2: bad JSON at column", "stored 2 spans; left out 1 bad record"]);
    assert_eq!(sandbox.sql(SPANS), TWO);
}

#[test]
fn a_file_of_another_kind_is_never_a_success_with_no_rows() {
    let sandbox = Sandbox::new();
    sandbox.import(r#"{"users": []}"#, "").says(1, &["this JSON is not OTLP", "stored nothing"]);
    sandbox
        .import("Dear team,\nhello.\n", "")
        .says(1, &["its format is not one that gpublame reads"]);
    sandbox.import("", "").says(1, &["input: it is empty"]);
    sandbox.import("[".repeat(100_000), "").says(1, &["input"]);
    sandbox.run("import absent.json").says(1, &["absent.json: No such file"]);
}

#[test]
fn empty_lists_fractions_and_nulls_are_valid_attributes() {
    let sandbox = Sandbox::new();
    sandbox.configure("[attributes]\nkeep_all = true");
    let attributes = r#""attributes":[{"key":"a","value":{"arrayValue":{}}},{"key":"b","value":{"kvlistValue":{}}},
        {"key":"c","value":{"doubleValue":1.5}},{"key":"d","value":{"doubleValue":"NaN"}},{"key":"e","value":null}]"#;
    let root = span(7, 1, 0, "verify", 0, 9).set("parentSpanId", ());
    sandbox.import(root.request().replace(r#""attributes":[]"#, attributes), "").ok();
    let stored = &sandbox.list("sql 'select attributes from spans'")[0]["attributes"];
    assert_eq!(stored, r#"{"a":"[]","b":"{}","c":"1.5","d":"NaN","e":""}"#);
}

#[test]
fn a_whole_number_may_be_written_with_a_point() {
    let sandbox = Sandbox::new();
    let root = two()[0].clone().set("kind", 2.0).set("status", json!({"code": 2.0}));
    sandbox.import(root.request(), "").ok();
    assert_eq!(sandbox.sql("select kind, error from spans"), ["server,true"]);
}

#[test]
fn tempos_json_has_other_keys_base64_ids_and_named_kinds() {
    let span =
        two()[0].clone().set("spanId", "AQIDBAUG//4=").set("traceId", "AAAAAAAAAAAAAAAAAAAAKg==");
    let request = span.set("kind", "SPAN_KIND_CLIENT").request();
    let old = request
        .replace("resourceSpans", "batches")
        .replace("scopeSpans", "instrumentationLibrarySpans");
    for file in [old, format!(r#"{{"trace": {request}}}"#)] {
        let sandbox = Sandbox::new();
        sandbox.import(file, "").ok();
        assert_eq!(
            sandbox.sql("select trace_id, span_id, kind from spans"),
            [format!("{:032x},010203040506fffe,client", 42)]
        );
    }
}

#[test]
fn jaegers_json_counts_microseconds_and_has_parents_in_references() {
    let reference = |kind, id| json!({"refType": kind, "traceID": "7", "spanID": id});
    let spans = json!([
        {"traceID": "7", "spanID": "1", "operationName": "verify", "startTime": T0_MS * 1000, "duration": 900_000, "references": null},
        {"traceID": "7", "spanID": "2", "operationName": "ocr", "startTime": T0_MS * 1000, "duration": 500_000, "processID": "p",
         "references": [reference("FOLLOWS_FROM", "9"), reference("CHILD_OF", "1")], "tags": [{"key": "error", "value": true}]},
    ]);
    let sandbox = Sandbox::new();
    sandbox
        .import(
            json!({"data": [{"spans": spans, "processes": {"p": {"serviceName": "w"}}}]})
                .to_string(),
            "",
        )
        .ok();
    assert_eq!(sandbox.sql(SPANS), TWO);
    assert_eq!(sandbox.sql("select service from spans where error"), ["w"]);
}

#[test]
fn both_halves_of_a_shared_zipkin_span_survive() {
    let half = |service, shared, us| {
        json!({"traceId": "7", "id": "1", "name": "get", "timestamp": T0_MS * 1000, "duration": us, "shared": shared,
               "localEndpoint": {"serviceName": service}})
    };
    let sandbox = Sandbox::new();
    let file = json!([half("api", true, 3000), half("web", false, 5000)]).to_string();
    (0..2).for_each(|_| drop(sandbox.import(&file, "").ok()));
    assert_eq!(
        sandbox.sql("select service, parent_span_id from spans order by service"),
        ["api,0000000000000001", "web,"]
    );
}

#[test]
fn spans_that_share_an_id_are_counted_and_settled_in_any_order() {
    let tries = [span(7, 1, 0, "verify", 0, 900), span(7, 1, 0, "verify", 0, 400)];
    for order in [[0, 1], [1, 0]] {
        let sandbox = Sandbox::new();
        order.iter().for_each(|&at| drop(sandbox.import(tries[at].request(), "").ok()));
        assert_eq!(sandbox.sql(SPANS), TWO[..1]);
        assert_eq!(sandbox.json("doctor")["conflicting_spans"], 1);
    }
}

#[test]
fn a_folder_and_standard_input_are_read() {
    let (sandbox, [root, child]) = (Sandbox::new(), two());
    std::fs::create_dir_all(sandbox.path("in/deeper")).unwrap();
    sandbox.write("in/deeper/a", root.request());
    sandbox.write("b", child.request());
    Run::of(sandbox.command("import in -").stdin(std::fs::File::open(sandbox.path("b")).unwrap()))
        .ok();
    assert_eq!(sandbox.sql(SPANS), TWO);
}

#[test]
fn javas_logging_exporter_is_read_from_among_the_applications_log() {
    let [root, child] = two().map(|span| {
        span.request().parse::<serde_json::Value>().unwrap()["resourceSpans"][0].to_string()
    });
    let banner = "starting\n".repeat(20_000);
    for file in [
        format!("{root}\n{child}\n"),
        format!("[{root}, {child}]"),
        format!("{{\n\"resourceSpans\": [\n{root},\n{child}\n]}}"),
        format!(
            "Mar 10, 2026 9:00:01 AM export\nINFO: {root}\n{{\"level\":\"info\"}}\nINFO: {child}\n"
        ),
        format!("{banner}[otel.javaagent] [worker-1] INFO exporter - {root}\napi-1  | {child}\n"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.import(file, "").ok();
        assert_eq!(sandbox.sql(SPANS), TWO);
    }
    let broken = format!("INFO: {}\nINFO: {child}\n", &root[..60]);
    Sandbox::new().import(broken, "").says(1, &["line 1: bad JSON", "stored 1 span"]);
}

#[test]
fn pythons_span_is_read_on_one_line_or_indented_and_a_cut_one_is_reported() {
    let span = json!({
        "name": "verify", "context": {"trace_id": "0x7", "span_id": "0x1"}, "parent_id": null,
        "start_time": "2026-03-10T09:00:00.000000Z", "end_time": "2026-03-10T09:00:00.900000Z",
    });
    let indented = format!("{span:#}\n").replace("  ", "    ");
    for file in [span.to_string(), format!("{span:#}"), format!("[{span}]"), indented.clone()] {
        let sandbox = Sandbox::new();
        sandbox.import(file, "").ok();
        assert_eq!(sandbox.sql(SPANS), TWO[..1]);
    }
    let cut = &indented[..indented.find("    \"parent_id").unwrap()];
    Sandbox::new().import(format!("{indented}{cut}"), "").says(0, &["cut short", "stored 1 span"]);
    Sandbox::new().import(format!("{cut}{indented}"), "").says(1, &["cut short", "stored 1 span"]);
}

#[test]
fn a_file_of_other_metrics_fails_when_it_is_named_and_not_when_its_folder_is() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("in")).unwrap();
    sandbox.write("in/traces", lines(&two()));
    sandbox.write("in/metrics", "# TYPE up gauge\nup 1\n");
    sandbox.run("import in").says(0, &["warning: in/metrics: it has no metric"]);
    sandbox.run("import in/traces in/metrics").says(1, &["error: in/metrics: it has no metric"]);
}

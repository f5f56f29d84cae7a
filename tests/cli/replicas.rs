//! Which process served a call, and on which GPU it runs.

use crate::roles::post;
use crate::support::*;

/// A verification with one call to `address`, whose server's span `server` finishes.
fn call(n: i64, address: &str, start: i64, ms: i64, server: impl Fn(Span) -> Span) -> [Span; 3] {
    let served = span(n, 3, 2, "POST /run", start + 2, ms).kind(SERVER);
    [
        span(n, 1, 0, "POST /verify", start, ms + 4).kind(SERVER),
        post(n, 2, &format!("http://{address}/run"), start + 1, ms + 2),
        server(served.service("ocr-worker").attribute("http.host", address)),
    ]
}

fn replicas(sandbox: &Sandbox, columns: &str) -> Vec<String> {
    sandbox.sql(&format!("select distinct {columns} from calls order by {columns}"))
}

#[test]
fn two_processes_with_one_instance_id_are_told_apart_and_the_slow_one_is_named() {
    let verification = |n: i64| {
        let is_slow = n % 2 == 0 && (180..230).contains(&n);
        let (address, ms) =
            (["10.0.0.1:80", "10.0.0.2:80"][n as usize % 2], if is_slow { 9000 } else { 1000 });
        call(n, address, n * 10_000, ms + n % 7 * 10, |span| {
            span.resource("service.instance.id", "0")
        })
    };
    let sandbox = Sandbox::with(&Vec::from_iter((1..=300).flat_map(verification)));
    assert_eq!(replicas(&sandbox, "replica"), ["0@10.0.0.1:80", "0@10.0.0.2:80"]);
    assert_eq!(sandbox.blamed("replica"), ["0@10.0.0.1:80"]);
    assert_eq!(sandbox.json("analyze")["incidents"][0]["replica"], "0@10.0.0.1:80");
    sandbox.run(&format!("explain {:032x}", 200)).says(0, &["replica 0@10.0.0.1:80"]);
    sandbox.run("report --out report").ok();
    assert!(sandbox.read("report/index.html").contains("25 breaches at 0@10.0.0.1:80"));
}

#[test]
fn a_process_with_two_endpoints_is_one_replica() {
    let verification = |n: i64| {
        let (address, route) =
            [("10.0.0.1:80", "POST /front"), ("10.0.0.1:81", "POST /back")][n as usize % 2];
        call(n, address, n * 10_000, 1000, |span| {
            span.set("name", route).resource("k8s.pod.name", "ocr-0")
        })
    };
    let sandbox = Sandbox::with(&Vec::from_iter((1..=20).flat_map(verification)));
    assert_eq!(replicas(&sandbox, "model, replica"), ["ocr-worker,ocr-0"]);
    assert_eq!(sandbox.json("analyze")["models"][0]["replicas"].as_array().unwrap().len(), 1);
}

/// A page of dcgm-exporter for one second.
fn util(second: i64, labels: &str, percent: i64) -> String {
    format!("DCGM_FI_DEV_GPU_UTIL{{{labels}}} {percent} {}\n", T0_MS + second * 1000)
}

#[test]
fn replicas_that_no_name_or_label_gives_away_find_their_gpus_by_behaviour() {
    // Each replica works for a part of each second that follows no pattern.
    let busy_ms =
        |replica: i64, second: i64| (second * second * (7 + 6 * replica) + second) % 89 * 10 + 10;
    let (mut spans, mut samples) = (vec![], String::new());
    for (replica, second) in
        (0..2).flat_map(|replica| (0..200).map(move |second| (replica, second)))
    {
        let (address, ms) = (format!("10.0.0.{replica}:80"), busy_ms(replica, second));
        let server = |span: Span| span.service("kestrel");
        spans.extend(call(1 + 1000 * replica + second, &address, second * 1000, ms, server));
        let labels = format!("UUID=\"GPU-{0}\",gpu=\"{0}\",Hostname=\"n1\"", 1 - replica);
        samples += &util(second + 1, &labels, ms / 10);
    }
    let sandbox = Sandbox::with(&spans);
    assert_eq!(sandbox.count("calls"), 0);
    sandbox.import(samples, "").ok();
    assert_eq!(
        replicas(&sandbox, "model, replica, gpu, joined_by"),
        ["kestrel,10.0.0.0:80,GPU-1,behaviour", "kestrel,10.0.0.1:80,GPU-0,behaviour"]
    );
}

#[test]
fn a_pods_host_name_and_a_slices_bare_uuid_do_not_spoil_a_join() {
    let joined = |resource: &[(&str, &str)], labels: &str| {
        let server =
            |span| resource.iter().fold(span, |span: Span, (key, value)| span.resource(key, value));
        let sandbox = Sandbox::with(&call(1, "ocr:80", 1000, 500, server));
        let other = util(1, "UUID=\"GPU-9\",gpu=\"0\",Hostname=\"n9\"", 5);
        sandbox.import(util(1, labels, 50) + &other, "").ok();
        replicas(&sandbox, "gpu")
    };
    let whole = "UUID=\"GPU-1\",gpu=\"0\",Hostname=\"n1\"";
    assert_eq!(joined(&[("host.name", "ocr-0"), ("k8s.node.name", "n1")], whole), ["GPU-1"]);
    assert_eq!(joined(&[("host.name", "ocr-0")], &format!("{whole},pod=\"ocr-0\"")), ["GPU-1"]);
    let slice = format!("{whole},GPU_I_ID=\"3\",GPU_I_PROFILE=\"1g.10gb\",pod=\"ocr-0\"");
    let stated = [("k8s.pod.name", "ocr-0"), ("gpu.uuid", "5c1f0a52-7d0e-5b9a-9c55-0e1d2f3a4b5c")];
    assert_eq!(joined(&stated, &slice), ["GPU-1/mig-3"]);
}

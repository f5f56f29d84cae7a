//! From latency to money.

use crate::support::*;

#[test]
fn completion_falls_with_latency_and_a_batchs_gpu_time_is_shared() {
    // Of the 100 late ones half leave, and of the others a tenth.
    let own = |n: i64| {
        let (vendor_ms, leaves) =
            if (300..400).contains(&n) { (9000, n % 2 == 0) } else { (500, n % 10 == 0) };
        let root = span(n, 1, 0, "verify", n * 5000, 1000 + vendor_ms);
        let call = span(n, 2, 1, "read", n * 5000, 1000).model("ocr").service("worker");
        [
            root.attribute("result", if leaves { "left" } else { "passed" }),
            call.attribute("kyc.batch_size", "4"),
            span(n, 3, 1, "screen", n * 5000 + 1000, vendor_ms).kind(CLIENT),
        ]
    };
    let sandbox = Sandbox::new();
    sandbox.configure("[outcome]\nattribute = \"result\"\ncompleted = [\"passed\"]");
    sandbox.import(lines(&Vec::from_iter((1..=600).flat_map(own))), "").ok();
    assert_eq!(
        sandbox.sql("select verifications, completed from completion"),
        ["500,450", "100,50"]
    );
    assert_eq!(sandbox.sql("select model, gpu_seconds_each from gpu_costs"), ["ocr,0.25"]);
    sandbox.run("report --out out").ok();
    assert!(sandbox.read("out/index.html").contains("about 40 (30 to 50)"));
}

#[test]
fn calls_that_overlap_on_a_gpu_share_its_time() {
    // Every five seconds four calls of 2 s come 100 ms apart, and so keep the GPU busy for 2.3 s.
    let own = |n: i64| {
        let start = n / 4 * 5000 + n % 4 * 100;
        let call = span(n, 2, 1, "generate", start, 2000).model("llm").service("worker");
        [span(n, 1, 0, "verify", start, 2010), call.attribute("gpu.uuid", "GPU-1")]
    };
    let sandbox = Sandbox::with(&Vec::from_iter((4..404).flat_map(own)));
    assert_eq!(sandbox.sql("select round(gpu_seconds) from gpu_costs"), ["230.0"]);
}

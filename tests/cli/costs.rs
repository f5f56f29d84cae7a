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
fn calls_that_overlap_share_the_time_of_their_replicas_gpus() {
    // Every five seconds four calls of 2 s come 100 ms apart. So a first GPU is busy for 2.3 s, a second
    // for 2.1 s, a third for 1.9 s and a fourth for 1.7 s.
    let own = |n: i64| {
        let start = n / 4 * 5000 + n % 4 * 100;
        let call = span(n, 2, 1, "generate", start, 2000).model("llm").service("worker");
        [span(n, 1, 0, "verify", start, 2010), call.resource("k8s.pod.name", "llm-0")]
    };
    for (gpus, seconds) in [(1, "230.0"), (2, "440.0"), (8, "800.0")] {
        let sandbox = Sandbox::with(&Vec::from_iter((4..404).flat_map(own)));
        let sample = |n: i64| {
            let labels = format!("UUID=\"GPU-{}\",pod=\"llm-0\"", n % gpus);
            format!("DCGM_FI_DEV_GPU_UTIL{{{labels}}} 40 {}\n", T0_MS + n / gpus * 10_000)
        };
        sandbox.import(String::from_iter((0..52 * gpus).map(sample)), "").ok();
        assert_eq!(sandbox.sql("select round(gpu_seconds) from gpu_costs"), [seconds]);
    }
}

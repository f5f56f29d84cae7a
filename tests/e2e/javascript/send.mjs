// Sends 30 verifications with the official JavaScript SDK: node send.mjs grpc|proto|http URL
import { ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { BasicTracerProvider, BatchSpanProcessor } from "@opentelemetry/sdk-trace-base";

const [protocol, url] = process.argv.slice(2);
const { OTLPTraceExporter } = await import(`@opentelemetry/exporter-trace-otlp-${protocol}`);
const exporter = new OTLPTraceExporter({ url, compression: "gzip" });
const provider = new BasicTracerProvider({ spanProcessors: [new BatchSpanProcessor(exporter)] });
const tracer = provider.getTracer("test");

for (let n = 1; n <= 30; n++) {
  const startTime = new Date(Date.now() - 10_000 * n);
  const end = new Date(+startTime + (n === 1 ? 9000 : 500));
  const root = tracer.startSpan("verify", { startTime });
  const attributes = { "kyc.model": "ocr", "gpu.index": 1, "host.name": "n1", scores: [0.5, 1] };
  tracer.startSpan("read", { startTime, attributes }, trace.setSpan(ROOT_CONTEXT, root)).end(end);
  root.end(end);
}
await provider.shutdown();

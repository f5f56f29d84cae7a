// Takes an upload, notes it in PostgreSQL, and calls the models and the vendor. It makes no span itself.

const express = require("express");
const { Pool } = require("pg");

const callees = JSON.parse(process.env.CALLEES);
const turns = {};
const database = new Pool({ connectionString: process.env.DATABASE, max: 50 });
const app = express();

async function call(callee) {
  turns[callee] = (turns[callee] ?? 0) + 1;
  const answer = await fetch(callees[callee][turns[callee] % callees[callee].length], { method: "POST" });
  await answer.text();
  if (!answer.ok) throw new Error(`${callee} answered ${answer.status}`);
}

app.use(express.raw({ type: () => true, limit: "5mb" }));
app.get("/healthz", (request, response) => response.json("ok"));
app.post("/verifications", async (request, response) => {
  await database.query("update quota set used = used + 1");
  await Promise.all([call("ocr"), call("liveness")]);
  await call("face_match");
  await call("vendor");
  response.json({ status: "SUCCESS" });
});

database.query("create table quota as select 0 as used").then(() => {
  const server = app.listen(process.env.PORT, process.env.HOST, () => console.log("Listening"));
  // Node would close an idle connection sooner than Traefik does, and a request could meet that.
  server.keepAliveTimeout = 600_000;
});

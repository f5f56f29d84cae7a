//! A running `serve`, and stand-ins for the servers that gpublame talks to.

use std::fs::File;
use std::process::{Child, Command};

use reqwest::blocking::{Client, RequestBuilder};

use super::{Sandbox, eventually};

/// A process that is killed when this is dropped.
pub struct Running(pub Child);

pub struct Served {
    pub process: Running,
    pub grpc: String,
    pub http: String,
}

impl Sandbox {
    /// Starts `serve` on free ports. What it says goes to `serve.log`.
    pub fn serve(&self, flags: &str) -> Served {
        let mut command =
            self.command(&format!("serve --grpc 127.0.0.1:0 --http 127.0.0.1:0 {flags}"));
        let mut child =
            command.stderr(File::create(self.path("serve.log")).unwrap()).spawn().unwrap();
        let addresses = || {
            let log = self.read("serve.log");
            let (grpc, rest) = log.split_once("gRPC on ")?.1.split_once(", HTTP on ")?;
            Some((grpc.to_owned(), rest.split_once('\n')?.0.to_owned()))
        };
        eventually(|| {
            assert!(child.try_wait().unwrap().is_none(), "{}", self.read("serve.log"));
            addresses().is_some()
        });
        let (grpc, http) = addresses().unwrap();
        Served { process: Running(child), grpc, http }
    }
}

impl Served {
    pub fn request(&self, path: &str, content_type: &str) -> RequestBuilder {
        let client = Client::builder().no_proxy().build().unwrap();
        client.post(format!("http://{}{path}", self.http)).header("Content-Type", content_type)
    }

    /// Posts JSON, and gives the status and the answer.
    pub fn post(&self, path: &str, body: impl Into<Vec<u8>>) -> (u16, String) {
        let answer = self.request(path, "application/json").body(body.into()).send().unwrap();
        (answer.status().as_u16(), answer.text().unwrap())
    }

    pub fn get(&self, path: &str) -> String {
        let client = Client::builder().no_proxy().build().unwrap();
        client.get(format!("http://{}{path}", self.http)).send().unwrap().text().unwrap()
    }

    /// The value on `/metrics` of the first series whose line holds all these pieces.
    pub fn metric(&self, pieces: &[&str]) -> Option<f64> {
        let page = self.get("/metrics");
        page.lines()
            .find(|line| !line.starts_with('#') && pieces.iter().all(|piece| line.contains(piece)))?
            .rsplit(' ')
            .next()?
            .parse()
            .ok()
    }

    pub fn terminate(self) -> Option<i32> {
        self.process.terminate()
    }
}

impl Running {
    /// Sends SIGTERM, and gives the exit code.
    pub fn terminate(mut self) -> Option<i32> {
        Command::new("sh").args(["-c", &format!("kill {}", self.0.id())]).status().unwrap();
        self.0.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Answers each request with `answer(request's head, body)` until the test ends, and gives its URL.
pub fn stub<F>(answer: F) -> String
where
    F: Fn(&axum::http::request::Parts, String) -> (u16, String) + Clone + Send + Sync + 'static,
{
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    listener.set_nonblocking(true).unwrap();
    let handler = async move |head: axum::http::request::Parts, body: axum::body::Bytes| {
        let (status, text) = answer(&head, String::from_utf8_lossy(&body).into_owned());
        (axum::http::StatusCode::from_u16(status).unwrap(), text)
    };
    std::thread::spawn(move || {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            axum::serve(listener, axum::Router::new().fallback(handler)).await
        })
    });
    url
}

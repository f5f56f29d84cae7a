//! A folder with a store, the binary, and ways to make small inputs.

mod server;
mod spans;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use server::{Running, Served, stub};
pub use spans::{
    CLIENT, CONSUMER, INTERNAL, PRODUCER, SERVER, Span, T0_MS, lines, one_request, span,
};

pub struct Sandbox {
    folder: tempfile::TempDir,
}

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub out: String,
    pub err: String,
}

/// Splits at spaces, except within single quotes.
fn words(line: &str) -> Vec<String> {
    let parts = line.split('\'').enumerate();
    parts
        .flat_map(|(at, part)| match at % 2 {
            0 => part.split_whitespace().map(String::from).collect(),
            _ => vec![part.to_owned()],
        })
        .collect()
}

impl Sandbox {
    pub fn new() -> Sandbox {
        Sandbox { folder: tempfile::tempdir().unwrap() }
    }

    pub fn with(spans: &[Span]) -> Sandbox {
        let sandbox = Sandbox::new();
        sandbox.import(lines(spans), "").ok();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Every file beneath a folder.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let (mut pending, mut files) = (vec![self.path(folder)], vec![]);
        while let Some(path) = pending.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => files.extend(path.exists().then_some(path)),
            }
        }
        files.sort();
        files
    }

    /// Later commands use this config.
    pub fn configure(&self, toml: &str) {
        self.write("config.toml", toml);
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpublame"));
        command.args(words(line)).current_dir(self.folder.path());
        command
            .env("GPUBLAME_STORE", "store")
            .env_remove("GPUBLAME_CONFIG")
            .env_remove("GPUBLAME_TOKEN")
            .env_remove("GPUBLAME_KEY_SECRET")
            .env("NO_PROXY", "*");
        if self.path("config.toml").exists() {
            command.env("GPUBLAME_CONFIG", "config.toml");
        }
        command
    }

    pub fn run(&self, line: &str) -> Run {
        Run::of(&mut self.command(line))
    }

    pub fn import(&self, bytes: impl AsRef<[u8]>, flags: &str) -> Run {
        self.write("input", bytes);
        self.run(&format!("import input {flags}"))
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --format json")).ok()).unwrap()
    }

    pub fn list(&self, line: &str) -> Vec<Value> {
        self.json(line).as_array().unwrap().clone()
    }

    /// The rows of a query, as lines of CSV.
    pub fn sql(&self, query: &str) -> Vec<String> {
        let rows = Run::of(self.command("sql --format csv").arg(query)).ok();
        rows.lines().skip(1).map(String::from).collect()
    }

    /// The verifications and the breaches that `analyze` counts.
    pub fn counts(&self) -> [u64; 2] {
        let found = self.json("analyze");
        ["verifications", "breaches"].map(|key| found[key].as_u64().unwrap())
    }

    /// The different values that the breaches have in some columns.
    pub fn blamed(&self, columns: &str) -> Vec<String> {
        self.sql(&format!("select distinct {columns} from breaches order by {columns}"))
    }

    pub fn count(&self, table: &str) -> usize {
        self.sql(&format!("select count(*) from {table}"))[0].parse().unwrap()
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Run {
        let done = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run { code: done.status.code().unwrap(), out: text(done.stdout), err: text(done.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}", self.err);
        self.out
    }

    /// Checks the exit code, and that each phrase stands on one of the two streams.
    #[track_caller]
    pub fn says(&self, code: i32, phrases: &[&str]) {
        let text = format!("{}{}", self.out, self.err);
        assert_eq!(self.code, code, "{text}");
        phrases
            .iter()
            .for_each(|phrase| assert!(text.contains(phrase), "no `{phrase}` in: {text}"));
    }
}

/// Waits for something that another process is about to do. The limit only ends a hang.
#[track_caller]
pub fn eventually(mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < Duration::from_secs(90), "it never happened");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(vec![], Default::default());
    std::io::Write::write_all(&mut packed, bytes).unwrap();
    packed.finish().unwrap()
}

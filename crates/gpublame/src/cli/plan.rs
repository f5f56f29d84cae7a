//! The flags of `plan`.

use clap::Args;

use super::values::share;
use super::{Output, QueryFlags};

#[derive(Debug, Args)]
pub struct Plan {
    /// Multiply the window's traffic by this factor
    #[arg(long, value_name = "X", value_parser = multiple)]
    pub load: Option<f64>,
    /// Give a model this many replicas, optionally on one kind of card. Each new one has its own GPU; repeatable
    #[arg(long, value_name = "MODEL=N[:CARD]", value_parser = of_model(replicas))]
    pub replicas: Vec<(String, (usize, Option<String>))>,
    /// Make a model faster by this factor; repeatable
    #[arg(long, value_name = "MODEL=X", value_parser = of_model(multiple))]
    pub speedup: Vec<(String, f64)>,
    /// Run the second model on the GPUs of the first; repeatable
    #[arg(long, value_name = "A,B", value_parser = pair)]
    pub colocate: Vec<(String, String)>,
    /// Limit a model's batches to a size that was seen, and let a call wait this long for others; repeatable
    #[arg(long, value_name = "MODEL=N[:DELAY]", value_parser = of_model(batch))]
    pub batch: Vec<(String, (usize, Option<i64>))>,
    /// Give the order for this day too, from the growth and the weekly pattern of the days up to the window's end
    #[arg(long, value_name = "DATE", conflicts_with_all = ["load", "replicas", "speedup", "colocate", "batch", "target_breach_rate"])]
    pub by_date: Option<jiff::civil::Date>,
    /// The days from an order to its GPUs' first call, for the date by which to order [default: 30]
    #[arg(long, value_name = "DAYS", value_parser = clap::value_parser!(i32).range(0..=1000))]
    pub lead_days: Option<i32>,
    /// Find the fewest GPUs that hold this rate (0.01 or 1%) in the window's busiest ten minutes
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub target_breach_rate: Option<f64>,
    /// Hold that rate even with any one replica lost
    #[arg(long, visible_alias = "lose-one")]
    pub spare: bool,
    /// Override the inferred routing: random, in_turn (round robin), two_choices, least_busy or shared_queue; repeatable
    #[arg(long, value_name = "MODEL=RULE", value_parser = of_model(|rule| Ok(rule.to_owned())))]
    pub routing: Vec<(String, String)>,
    /// Override the inferred concurrency, which is the number of batches that a replica works on at once; repeatable
    #[arg(long, value_name = "MODEL=N", value_parser = of_model(count))]
    pub concurrency: Vec<(String, usize)>,
    /// Keep the window's incidents in the service times
    #[arg(long)]
    pub with_incidents: bool,
    /// Replay the window under the autoscaler of `export hpa`, at this percent of utilisation or so many calls a pod [default: the cheapest that holds]
    #[arg(long, value_name = "TARGET", value_parser = multiple)]
    pub autoscale: Option<Option<f64>>,
    #[command(flatten)]
    pub scaling: Scaling,
    #[command(flatten)]
    pub query: QueryFlags,
    #[command(flatten)]
    pub output: Output,
}

/// What an autoscaler looks at.
#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum ScaleOn {
    #[value(alias = "utilization")]
    Utilisation,
    Queue,
}

/// An autoscaler's signal and bounds.
#[derive(Debug, Args)]
pub struct Scaling {
    /// What the autoscaler looks at: the GPUs' utilisation, or the calls that wait or work at a pod
    #[arg(long, value_name = "SIGNAL", default_value = "utilisation")]
    pub scale_on: ScaleOn,
    /// The autoscaler's fewest replicas
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub min: u32,
    /// Its most replicas
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub max: u32,
    /// The time from asking for a pod to its first call, for the replay
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = super::values::interval)]
    pub start_up: i64,
}

type Parsed<T> = Result<T, &'static str>;

fn of_model<T>(value: fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<(String, T)> + Clone {
    move |text| {
        text.rsplit_once('=')
            .ok_or("expected a model's name, = and a value")
            .and_then(|(model, text)| Ok((model.trim().into(), value(text.trim())?)))
    }
}

pub fn multiple(text: &str) -> Parsed<f64> {
    text.trim_end_matches(['x', '×'])
        .parse()
        .ok()
        .filter(|multiple| (0.001..=1000.0).contains(multiple))
        .ok_or("expected a multiple from 0.001 to 1000, such as 3 or 1.5")
}

fn count(text: &str) -> Parsed<usize> {
    text.parse()
        .ok()
        .filter(|count| (1..=100_000).contains(count))
        .ok_or("expected a whole number from 1 to 100000")
}

fn replicas(text: &str) -> Parsed<(usize, Option<String>)> {
    let (number, card) =
        text.split_once(':').map_or((text, None), |(number, card)| (number, Some(card.into())));
    Ok((count(number)?, card))
}

fn batch(text: &str) -> Parsed<(usize, Option<i64>)> {
    let (size, delay) = replicas(text)?;
    let delay = delay.map(|text| gpublame_telemetry::time::parse_duration(&text)).transpose();
    Ok((size, delay.or(Err("expected a size and perhaps a delay, such as 4 or 4:20ms"))?))
}

fn pair(text: &str) -> Parsed<(String, String)> {
    text.split_once(',')
        .map(|(a, b)| (a.trim().into(), b.trim().into()))
        .filter(|(a, b)| a != b)
        .ok_or("expected two different models, such as ocr,arcface")
}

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
    /// Replay the window under the autoscaler of `export hpa`, at this GPU utilisation [default: the cheapest that holds]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(1..100))]
    pub autoscale: Option<Option<u32>>,
    #[command(flatten)]
    pub scaling: Scaling,
    #[command(flatten)]
    pub query: QueryFlags,
    #[command(flatten)]
    pub output: Output,
}

/// An autoscaler's bounds.
#[derive(Debug, Args)]
pub struct Scaling {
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

fn multiple(text: &str) -> Parsed<f64> {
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

fn pair(text: &str) -> Parsed<(String, String)> {
    text.split_once(',')
        .map(|(a, b)| (a.trim().into(), b.trim().into()))
        .filter(|(a, b)| a != b)
        .ok_or("expected two different models, such as ocr,arcface")
}

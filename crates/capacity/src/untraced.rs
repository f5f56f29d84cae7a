//! Whether the traced work explains the GPUs' utilisation. Where it does not, the load is higher than the traces show.

use std::collections::BTreeSet;

use gpublame_attribution::thresholds::MOSTLY_UNTRACED;
use gpublame_telemetry::stats::mean;
use gpublame_telemetry::text::{list, percent};

use super::observe::Observed;
use super::times;

impl Observed {
    /// A model's GPUs' utilisation for each second of traced work on them, weights included.
    pub(crate) fn util_per_traced(&self, model: &str) -> Option<f64> {
        let names: BTreeSet<_> = self
            .replicas
            .iter()
            .filter(|replica| *replica.model == *model)
            .filter_map(|replica| replica.gpu.as_ref())
            .collect();
        let (busy, traced) = names
            .into_iter()
            .filter_map(|name| self.gpus.get(name))
            .fold((0.0, 0.0), |(busy, traced), gpu| (busy + gpu.busy, traced + gpu.traced));
        let weight = mean(
            self.calls
                .iter()
                .filter(|call| *self.replicas[call.replica].model == *model)
                .map(|call| call.served.weight),
        )?;
        (traced >= 3.0 && busy > 0.0).then(|| busy / traced / weight)
    }

    /// How many traces each stands for beyond its weight, to explain the GPUs' utilisation.
    pub(crate) fn unexplained(&self, warnings: &mut Vec<String>) -> f64 {
        let models: BTreeSet<&str> = self.replicas.iter().map(|replica| &*replica.model).collect();
        let known: Vec<(&str, f64)> = models
            .into_iter()
            .filter_map(|model| Some((model, self.util_per_traced(model)?)))
            .collect();
        let (high, names): (Vec<f64>, Vec<&str>) = known
            .iter()
            .filter(|(_, ratio)| *ratio >= MOSTLY_UNTRACED)
            .map(|&(model, ratio)| (ratio, model))
            .unzip();
        if known.is_empty() {
            warnings.push("No GPU samples show whether traced work is all the work. If traces are sampled, give --sample-rate.".into());
        }
        let Some(most) = high.into_iter().reduce(f64::max) else { return 1.0 };
        warnings.push(format!(
            "Traces account for only {} of the work on the GPUs of {}. Give --sample-rate, as 1 if all traces are kept. Until then all traffic is taken to be {} what is traced.",
            percent(most.recip()), list(&names), times(most)
        ));
        most
    }
}

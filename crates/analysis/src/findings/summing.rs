//! From a survey to its findings, and to its report.

use gpublame_store::Table;
use gpublame_telemetry::time::Window;
use rayon::prelude::*;

use super::tally::Tally;
use super::{Findings, Incident, Report, Worst, charts};
use crate::blame::Scene;
use crate::reduce::Key;
use crate::{Result, Survey};

/// How many waterfalls a report has for each model, and for the stages without one.
const WATERFALLS: usize = 3;

impl Survey<'_> {
    /// Counts the window's verifications and blames each breach.
    pub fn findings(&self) -> Result<Findings> {
        let mut all = Tally::default();
        self.tallies(&self.hours(Table::Spans))?.into_iter().for_each(|tally| all.merge(tally));
        Ok(all.finish(self, self.overview()?))
    }

    /// Each hour's sums. Choosing the roots takes a look at every hour, so the hours are first summed
    /// with the roots that their neighbours suggest, and again only where that turns out wrong.
    pub(crate) fn tallies(&self, hours: &[i64]) -> Result<Vec<Tally>> {
        let mut tallies = self.kept_tallies(hours);
        self.fill(hours, &mut tallies)?;
        let roots = &self.overview()?.roots;
        for (&hour, tally) in hours.iter().zip(&mut tallies) {
            let chosen = Some(roots.within(&*self.shelf.outline(hour)?));
            tally.take_if(|tally| tally.roots != chosen);
        }
        self.fill(hours, &mut tallies)?;
        Ok(tallies.into_iter().flatten().collect())
    }

    pub(crate) fn kept_tallies(&self, hours: &[i64]) -> Vec<Option<Tally>> {
        hours.par_iter().map(|&hour| self.shelf.kept(&self.tally_key(hour)?)).collect()
    }

    /// Only a whole hour's sums are kept.
    fn tally_key(&self, hour: i64) -> Option<Key> {
        (self.query.window.intersect(Window::hour(hour)) == Window::hour(hour))
            .then(|| self.shelf.tally_key(hour))
    }

    pub(crate) fn fill(&self, hours: &[i64], tallies: &mut [Option<Tally>]) -> Result<()> {
        let (missing, slots): (Vec<i64>, Vec<_>) =
            hours.iter().zip(tallies).filter(|(_, tally)| tally.is_none()).unzip();
        let sum = |scene: &Scene| {
            let tally = Tally::of(scene);
            self.tally_key(scene.number).inspect(|key| self.shelf.keep(key, &tally));
            Ok(tally)
        };
        let mut slots = slots.into_iter();
        self.visit(&missing, sum, |_, tally| {
            slots.next().into_iter().zip([tally]).for_each(|(slot, tally)| *slot = Some(tally));
            Ok(())
        })
    }

    /// The findings, with charts and waterfalls.
    pub fn report(&self) -> Result<Report> {
        let overview = self.overview()?;
        let (mut all, mut charts) = (Tally::default(), charts::Builder::new(self, overview));
        self.visit(
            &self.hours(Table::Spans),
            |scene| Ok(Tally::of(scene)),
            |scene, tally| {
                all.merge(tally);
                charts.add(scene)
            },
        )?;
        let findings = all.finish(self, overview);
        let mut largest: Vec<&Incident> = findings.incidents.iter().collect();
        largest.sort_by_key(|incident| std::cmp::Reverse(incident.breaches));
        let mut worst: Vec<Worst> = Vec::new();
        for incident in largest {
            let breach = || {
                findings
                    .breach_list
                    .iter()
                    .find(|breach| breach.trace_id == incident.worst_trace_id)
            };
            if worst.iter().filter(|shown| shown.breach.model == incident.model).count()
                < WATERFALLS
                && let Some(breach) = breach()
            {
                let waterfall = crate::explain::waterfall_at(&self.shelf, breach)?;
                worst
                    .extend(waterfall.map(|waterfall| Worst { breach: breach.clone(), waterfall }));
            }
        }
        Ok(Report { gpus: self.gpus(&findings)?, charts: charts.finish()?, worst, findings })
    }
}

//! Keeps simulated rows out of a store that holds real ones.
//!
//! A simulation marks the empty store that it fills, and the first real writer takes the mark away.

use std::sync::atomic::Ordering;

use crate::objects::Put;
use crate::{Error, FORMAT, Result, Store, Table, layout};

impl Store {
    /// Whether a simulation has filled it, and nothing else has been written since.
    pub fn is_simulated(&self) -> Result<bool> {
        match self.objects.get(layout::SIMULATED) {
            Err(error) if error.is_not_found() => Ok(false),
            mark => mark.map(|_| true),
        }
    }

    /// The store, for writing simulated rows. It must be empty, or hold only such rows.
    pub fn for_simulation(self) -> Result<Store> {
        if !self.is_simulated()? {
            let snapshot = self.snapshot()?;
            if Table::ALL.into_iter().any(|table| snapshot.hours(table).next().is_some()) {
                return Err(Error::HoldsRealRows(self.root));
            }
            self.create()?;
            let mark = format!("gpublame simulated format {FORMAT}\n");
            self.objects.put(layout::SIMULATED, mark.into(), Put::Unique)?;
        }
        Ok(Store { simulates: true, ..self })
    }

    /// Makes the store ready for this writer's rows.
    pub(crate) fn admit_rows(&self) -> Result<()> {
        self.create()?;
        if self.simulates || self.is_unmarked.load(Ordering::Relaxed) {
            return Ok(());
        }
        if self.is_simulated()? {
            self.objects.delete(layout::SIMULATED)?;
            (self.notice)(&format!(
                "{} holds simulated rows, which now count beside those that are added.",
                self.root.display()
            ));
        }
        self.is_unmarked.store(true, Ordering::Relaxed);
        Ok(())
    }
}

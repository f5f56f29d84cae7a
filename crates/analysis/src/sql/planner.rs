//! What a query needs of each table, found by optimising it over tables that have no rows.

use gpublame_telemetry::time::Window;
use polars::prelude::*;
use polars_plan::plans::{IR, IRPlan, is_elementwise_rec, node_to_expr};

use crate::Result;
use crate::columns::Columns;

/// One place in a query where a table is read.
pub struct Scan {
    /// All the table's columns, by which it is known, and those that are read.
    pub table: Vec<PlSmallStr>,
    pub columns: Vec<PlSmallStr>,
    /// Every row that is kept meets all of these.
    conditions: Vec<Expr>,
}

pub fn scans(query: LazyFrame) -> PolarsResult<Vec<Scan>> {
    // A limit must stay a step of its own, or a filter above it would seem to apply to the table.
    let IRPlan { lp_top, lp_arena, expr_arena } =
        query.with_slice_pushdown(false).to_alp_optimized()?;
    let (mut scans, mut pending) = (Vec::new(), vec![(lp_top, vec![])]);
    while let Some((node, conditions)) = pending.pop() {
        match lp_arena.get(node) {
            IR::DataFrameScan { schema, output_schema, .. } => {
                let names = |schema: &SchemaRef| schema.iter_names_cloned().collect();
                scans.push(Scan {
                    table: names(schema),
                    columns: names(output_schema.as_ref().unwrap_or(schema)),
                    conditions,
                });
            }
            IR::Filter { input, predicate }
                if is_elementwise_rec(predicate.node(), &expr_arena) =>
            {
                pending.push((
                    *input,
                    [conditions, terms(&node_to_expr(predicate.node(), &expr_arena))].concat(),
                ))
            }
            IR::SimpleProjection { input, .. } => pending.push((*input, conditions)),
            other => pending.extend(other.inputs().map(|input| (input, vec![]))),
        }
    }
    Ok(scans)
}

/// The parts of a conjunction. An equality is two bounds.
fn terms(predicate: &Expr) -> Vec<Expr> {
    match predicate {
        Expr::BinaryExpr { left, op: Operator::And | Operator::LogicalAnd, right } => {
            [terms(left), terms(right)].concat()
        }
        Expr::BinaryExpr { left, op: Operator::Eq, right } => [Operator::GtEq, Operator::LtEq]
            .map(|op| Expr::BinaryExpr { left: left.clone(), op, right: right.clone() })
            .into(),
        other => vec![other.clone()],
    }
}

/// Whether a condition compares a time, perhaps cut to a coarser unit, with a constant.
fn is_bound_on(time: &str, condition: &Expr) -> bool {
    let Expr::BinaryExpr {
        left,
        op: Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq,
        right,
    } = condition
    else {
        return false;
    };
    let is_time = |side: &Expr| match side {
        Expr::Cast { expr, dtype, .. } => {
            **expr == col(time)
                && matches!(dtype.as_literal(), Some(DataType::Date | DataType::Datetime(..)))
        }
        other => *other == col(time),
    };
    let is_constant = |side: &Expr| side.clone().meta().root_names().is_empty();
    (is_time(left) && is_constant(right)) || (is_time(right) && is_constant(left))
}

impl Scan {
    /// For each window, whether a row whose column `time` lies in it may be kept. A bound holds somewhere
    /// in a window only if it holds at one of its ends.
    pub fn may_keep(&self, time: &str, windows: &[Window]) -> Result<Vec<bool>> {
        let ends =
            Vec::from_iter(windows.iter().flat_map(|window| [window.since, window.until - 1]));
        let (ends, mut may_keep) =
            (Columns::of(&ends).time(time, |&ns| ns).build()?, vec![true; windows.len()]);
        for bound in self.conditions.iter().filter(|condition| is_bound_on(time, condition)) {
            let holds = ends.clone().lazy().select([bound.clone().alias("holds")]).collect()?;
            let holds = Vec::from_iter(holds.column("holds")?.bool()?.iter());
            may_keep
                .iter_mut()
                .zip(holds.chunks(2))
                .for_each(|(may_keep, ends)| *may_keep &= ends.contains(&Some(true)));
        }
        Ok(may_keep)
    }
}

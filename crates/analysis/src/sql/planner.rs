//! What a query needs of each table, found by optimising it over tables that have no rows.

use gpublame_telemetry::time::Window;
use polars::prelude::*;
use polars_plan::plans::{
    AExpr, IR, IRAggExpr, IRPlan, MintermIter, is_elementwise_rec, node_to_expr,
};
use polars_plan::prelude::{Arena, Node};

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
            IR::Filter { input, predicate } => {
                pending.push((*input, narrowed(conditions, predicate.node(), &expr_arena)))
            }
            // polars turns a count of the rows that meet a condition into the sum of that condition.
            IR::Select { input, expr, .. }
                if let [only] = &expr[..]
                    && let AExpr::Agg(IRAggExpr::Sum(condition)) = expr_arena.get(only.node()) =>
            {
                pending.push((*input, narrowed(vec![], *condition, &expr_arena)))
            }
            IR::SimpleProjection { input, .. } => pending.push((*input, conditions)),
            other => pending.extend(other.inputs().map(|input| (input, vec![]))),
        }
    }
    Ok(scans)
}

/// Adds the parts of a predicate to the conditions above it. One that looks at other rows, as a mean does, needs them all.
fn narrowed(above: Vec<Expr>, predicate: Node, arena: &Arena<AExpr>) -> Vec<Expr> {
    let parts = Vec::from_iter(
        MintermIter::new(predicate, arena).map(|part| (part, node_to_expr(part, arena))),
    );
    let is_row_by_row = parts.iter().all(|(part, condition)| {
        is_elementwise_rec(*part, arena) || bounded_column(condition).is_some()
    });
    let own = parts.into_iter().flat_map(|(_, condition)| as_bounds(condition));
    above.into_iter().chain(own).filter(|_| is_row_by_row).collect()
}

/// An equality is two bounds.
fn as_bounds(condition: Expr) -> Vec<Expr> {
    match condition {
        Expr::BinaryExpr { left, op: Operator::Eq, right } => [Operator::GtEq, Operator::LtEq]
            .map(|op| Expr::BinaryExpr { left: left.clone(), op, right: right.clone() })
            .into(),
        other => vec![other],
    }
}

/// The column that a condition compares with a constant, perhaps after cutting it to a coarser unit of time.
fn bounded_column(condition: &Expr) -> Option<&str> {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq};
    let Expr::BinaryExpr { left, op: Lt | LtEq | Eq | Gt | GtEq, right } = condition else {
        return None;
    };
    let is_constant = |side: &Expr| side.clone().meta().root_names().is_empty();
    let is_time = |dtype: &DataTypeExpr| {
        matches!(dtype.as_literal(), Some(DataType::Date | DataType::Datetime(..)))
    };
    let side = if is_constant(right) { left } else { is_constant(left).then_some(right)? };
    let side = match &**side {
        Expr::Cast { expr, dtype, .. } if is_time(dtype) => expr,
        other => other,
    };
    if let Expr::Column(name) = side { Some(name) } else { None }
}

impl Scan {
    /// For each window, whether a row whose column `time` lies in it may be kept. A bound holds somewhere
    /// in a window only if it holds at one of its ends.
    pub fn may_keep(&self, time: &str, windows: &[Window]) -> Result<Vec<bool>> {
        let ends =
            Vec::from_iter(windows.iter().flat_map(|window| [window.since, window.until - 1]));
        let (ends, mut may_keep) =
            (Columns::of(&ends).time(time, |&ns| ns).build()?, vec![true; windows.len()]);
        for bound in
            self.conditions.iter().filter(|condition| bounded_column(condition) == Some(time))
        {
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

//! Selects the results of a case that can be compared.
//!
//! A hypervisor may move two virtual cores between shared and separate caches at any time, which changes every stack's
//! times severalfold.

use super::Cell;
use crate::workload::{CaseResult, compute_median};

/// Two core latencies within this factor are of the same placement.
const LATENCY_TOLERANCE: f64 = 1.5;

/// One case's results from all rounds, by stack. `None` is a job that exited before it reported the case.
#[derive(Clone)]
pub struct CaseSamples(pub Vec<Vec<Option<CaseResult>>>);

pub struct Summary {
    pub cells: Vec<Cell>,
    /// The largest [spread](compute_spread) of any stack that has several results.
    pub spread: Option<f64>,
    /// In microseconds. `None` if it was not measured, or if no latency has a result of every stack.
    pub core_latency: Option<f64>,
}

/// The difference between the largest and the smallest value, relative to the median.
pub fn compute_spread(values: &[f64]) -> f64 {
    let (minimum, maximum) = find_range(values);
    if minimum == maximum { 0.0 } else { (maximum - minimum) / compute_median(values.to_vec()) }
}

pub fn find_range(values: &[f64]) -> (f64, f64) {
    values.iter().fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), &value| (low.min(value), high.max(value)))
}

/// The values that were measured at `latency` from start to end, or all values.
fn list_values(results: &[Option<CaseResult>], latency: Option<f64>) -> Vec<f64> {
    let is_close = |actual: &f64| latency.is_none_or(|latency| (actual / latency).ln().abs() <= LATENCY_TOLERANCE.ln());
    let results = results.iter().flatten().filter(|result| result.core_latencies.iter().all(is_close));
    results.filter_map(|result| result.value).collect()
}

fn find_failure(results: &[Option<CaseResult>]) -> Option<Cell> {
    results.iter().find_map(|result| match result {
        None => Some(Cell::Failed),
        Some(result) => result.value.is_none().then_some(Cell::WrongData),
    })
}

impl CaseSamples {
    /// The smallest and the total number of values that the stacks without a failure have at `latency`.
    fn count_values(&self, latency: Option<f64>) -> (usize, usize) {
        let stacks = self.0.iter().filter(|results| find_failure(results).is_none());
        let counts = stacks.map(|results| list_values(results, latency).len());
        (counts.clone().min().unwrap_or(usize::MAX), counts.sum())
    }

    fn find_most_common_latency(&self) -> Option<f64> {
        let latencies = self.0.iter().flatten().flatten().flat_map(|result| result.core_latencies.iter().copied());
        latencies.max_by_key(|&latency| self.count_values(Some(latency)))
    }

    /// The number of comparable results that every stack has.
    pub fn count_comparable(&self) -> usize {
        self.count_values(self.find_most_common_latency()).0
    }

    pub fn summarize(&self) -> Summary {
        let core_latency = self.find_most_common_latency().filter(|_| self.count_comparable() > 0);
        let values: Vec<_> = self.0.iter().map(|results| list_values(results, core_latency)).collect();
        let spreads = values.iter().filter(|values| values.len() > 1).map(|values| compute_spread(values));
        let spread = spreads.max_by(f64::total_cmp);
        let make_cell = |(results, values): (&Vec<_>, _)| {
            find_failure(results).unwrap_or_else(|| Cell::Value(compute_median(values)))
        };
        Summary { cells: self.0.iter().zip(values).map(make_cell).collect(), spread, core_latency }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEAR: [f64; 2] = [0.05, 0.06];
    const FAR: [f64; 2] = [0.2, 0.22];

    fn make_samples(stacks: &[&[(f64, [f64; 2])]]) -> CaseSamples {
        let make_result = |&(value, latencies): &(f64, [f64; 2])| {
            Some(CaseResult { value: Some(value), core_latencies: latencies.to_vec() })
        };
        CaseSamples(stacks.iter().map(|results| results.iter().map(make_result).collect()).collect())
    }

    fn list_medians(summary: &Summary) -> Vec<Option<f64>> {
        summary.cells.iter().map(|cell| cell.value()).collect()
    }

    #[test]
    fn only_results_at_one_latency_are_compared() {
        let changed = [NEAR[0], FAR[0]];
        let samples = make_samples(&[
            &[(1.0, NEAR), (8.0, FAR), (10.0, FAR), (11.0, FAR)],
            &[(0.5, NEAR), (5.0, FAR), (0.7, changed), (5.0, FAR)],
        ]);
        let summary = samples.summarize();
        assert_eq!((list_medians(&summary), summary.spread), (vec![Some(10.0), Some(5.0)], Some(0.3)));
        assert!(FAR.contains(&summary.core_latency.unwrap()));
        assert_eq!(samples.count_comparable(), 2);
    }

    #[test]
    fn stacks_without_a_common_latency_have_none() {
        let samples = make_samples(&[&[(1.0, NEAR)], &[(5.0, FAR)]]);
        let summary = samples.summarize();
        assert_eq!((list_medians(&summary), summary.core_latency), (vec![Some(1.0), Some(5.0)], None));
        assert_eq!(samples.count_comparable(), 0);
    }

    #[test]
    fn a_failure_at_any_latency_is_shown_and_needs_no_more_rounds() {
        let mut samples = make_samples(&[&[(1.0, NEAR)], &[(2.0, NEAR)], &[(3.0, NEAR)]]);
        samples.0[0].push(None);
        samples.0[1].push(Some(CaseResult { value: None, core_latencies: FAR.to_vec() }));
        assert!(samples.summarize().cells == [Cell::Failed, Cell::WrongData, Cell::Value(3.0)]);
        assert_eq!(samples.count_comparable(), 1);
    }
}

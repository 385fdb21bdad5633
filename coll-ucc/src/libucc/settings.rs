//! Merges the user's UCC parameters with those that tandem requires for correct results.
//!
//! The `ucc` setting has already been validated and exported. UCC also reads `ucc.conf` and `ucx.conf`, which may
//! differ between hosts, so the ranks compare the configuration that UCC has computed from all sources.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tandem_common_ucx::{CommonModule, Error, Result};

/// Its value is a list of terms separated by `#`. Each selects the algorithm of some collectives.
const TUNE_KEY: &str = "TL_UCP_TUNE";

/// The transports that UCC may use.
const TRANSPORTS_KEY: &str = "CL_BASIC_TLS";
/// SHARP would otherwise use the service team, which tandem disables.
const SHARP_PARAMETER: (&str, &str) = ("TL_SHARP_USE_INTERNAL_OOB", "n");

/// UCC reads these only from the environment, where a prefix hides them from other users of UCC.
/// `USE_TUNING` applies the sections of `ucc.conf` that match the local CPU model, which may differ between ranks.
const FIXED_PARAMETERS: &[(&str, &str)] = &[("CLS", "basic"), ("TL_UCP_USE_TUNING", "n")];
/// With a radix above 2, each rank of an allreduce adds the operands in a different order.
const RADICES: &[(&str, &str)] = &[("TL_UCP_ALLREDUCE_KN_RADIX", "2"), ("TL_UCP_KN_RADIX", "0")];
/// These prevent a second worker, and make team creation a local operation.
const FIXED_CONTEXT_PARAMETERS: &[(&str, &str)] =
    &[("TL_UCP_SERVICE_WORKER", "n"), ("TL_UCP_PRECONNECT", "0"), ("INTERNAL_OOB", "0")];

/// tandem's wait loops already poll, and a bidirectional ring would double the message count.
const DEFAULT_PARAMETERS: &[(&str, &str)] = &[("TL_UCP_NPOLLS", "1"), (BIDIRECTIONAL_KEY, "n")];
const BIDIRECTIONAL_KEY: &str = "TL_UCP_REDUCE_SCATTERV_RING_BIDIRECTIONAL";

/// These algorithms support arbitrary displacements and post receives of the exact length.
const FIXED_TERMS: &[&str] = &["allgatherv:@ring", "alltoallv:@pairwise"];
/// Only small allgathers reach UCC as `allgather`. At small rank counts, the algorithms that split the data take more
/// steps without transferring fewer bytes.
const DEFAULT_TERMS: &[&str] = &[
    "allgather:@knomial",
    "bcast:[2-4]:@knomial",
    "bcast:0-128k:[5-inf]:@knomial",
    "reduce:[2-3]:@knomial",
    "allreduce:0-128k:[2-3]:@knomial",
];
/// UCC discards the entire tuning string if it cannot parse it, and reports success. To detect that, the string
/// disables this unused collective: a team that still supports it has not applied the string.
const SENTINEL_COLLECTIVE: &str = "fanin";
const COLLECTIVES: &str = "allgather allgatherv allreduce alltoall alltoallv barrier bcast fanin fanout gather gatherv \
    reduce reduce_scatter reduce_scatterv scatter scatterv";

#[derive(Clone)]
pub(crate) struct Settings {
    pub environment: Vec<(&'static str, String)>,
    transports: String,
    pub context: Vec<(&'static str, String)>,
    /// Whether a floating-point allreduce returns a bitwise identical result on all ranks.
    pub has_consistent_float_allreduce: bool,
    /// Whether a collective works with a tag of tandem's choice. All its parts then have that one tag.
    pub supports_user_tags: bool,
    /// A hash of the effective parameters of the transport layer, which select the algorithms.
    pub digest: u32,
    /// For error messages: the user's tuning string if there is one, otherwise tandem's.
    tuning: String,
}

fn get_user_value(key: &str) -> Option<String> {
    std::env::var(format!("UCC_{key}")).ok().filter(|value| !value.is_empty())
}

impl Settings {
    pub fn read(common_module: &CommonModule, version: [u32; 3]) -> Self {
        let record_ignored = |parameter: &str| {
            common_module.record_fallback(format!("UCC's {parameter} is ignored, since tandem sets it"))
        };
        let overridden = FIXED_PARAMETERS
            .iter()
            .chain(FIXED_CONTEXT_PARAMETERS)
            .filter(|(key, expected)| get_user_value(key).is_some_and(|value| value != *expected));
        overridden.for_each(|(key, _)| record_ignored(key));
        let has_consistent_float_allreduce =
            RADICES.iter().all(|(key, expected)| get_user_value(key).is_none_or(|value| value == *expected));
        if !has_consistent_float_allreduce {
            common_module.record_fallback("floating-point allreduce does not use UCC at this radix: expected UCC_TL_UCP_ALLREDUCE_KN_RADIX=2 and UCC_TL_UCP_KN_RADIX=0".into());
        }
        let defaults = DEFAULT_PARAMETERS.iter().filter(|(key, _)| get_user_value(key).is_none());
        let tuning = get_user_value(TUNE_KEY);
        let merged =
            merge_tuning(tuning.as_deref().unwrap_or(""), version, |term| record_ignored(&format!("tuning `{term}`")));
        let tuning = tuning.unwrap_or_else(|| merged.clone());
        let context =
            FIXED_CONTEXT_PARAMETERS.iter().map(|&(key, value)| (key, value.into())).chain([(TUNE_KEY, merged)]);
        let transports = add_ucp(&get_user_value(TRANSPORTS_KEY).unwrap_or_default());
        let environment = FIXED_PARAMETERS
            .iter()
            .chain(defaults)
            .chain(RADICES.iter().filter(|_| has_consistent_float_allreduce))
            .chain((transports != "ucp").then_some(&SHARP_PARAMETER));
        Self {
            environment: environment
                .map(|&(key, value)| (key, value.into()))
                .chain([(TRANSPORTS_KEY, transports.clone())])
                .collect(),
            transports,
            context: context.collect(),
            has_consistent_float_allreduce,
            // UCC 1.3 ignores the tag.
            supports_user_tags: version >= [1, 4, 4],
            digest: 0,
            tuning,
        }
    }

    /// Whether the user has enabled transports of UCC besides UCP.
    pub fn has_other_transports(&self) -> bool {
        self.transports != "ucp"
    }

    /// Checks that no file has overridden a parameter that tandem sets, and computes [`Self::digest`].
    /// `parameters` are the effective keys and values.
    pub fn verify(&mut self, parameters: &[(&str, &str)]) -> Result<()> {
        let radices = RADICES.iter().filter(|_| self.has_consistent_float_allreduce);
        for &(key, expected) in FIXED_PARAMETERS.iter().chain(radices).chain(&[(TRANSPORTS_KEY, &*self.transports)]) {
            if let Some((_, actual)) = parameters.iter().find(|&&(name, value)| name == key && value != expected) {
                return Err(Error::Unsupported(format!(
                    "a configuration file sets UCC_{key}={actual}; expected {expected}"
                )));
            }
        }
        let has_concurrent_parts = |&(key, value): &(&str, &str)| {
            key.starts_with("TL_UCP_")
                && (key.ends_with("_PIPELINE") || key == BIDIRECTIONAL_KEY)
                && !["auto", "n"].contains(&value)
        };
        self.supports_user_tags &= !parameters.iter().any(has_concurrent_parts);
        let affects_algorithms =
            |key: &str| (key == TRANSPORTS_KEY || key.starts_with("TL_UCP_")) && !key.ends_with("LOG_LEVEL");
        let compared: Vec<_> = parameters.iter().filter(|(key, _)| affects_algorithms(key)).collect();
        self.digest = FxBuildHasher.hash_one((compared, self.supports_user_tags)) as u32;
        Ok(())
    }

    /// Returns the error for a tuning string that UCC discarded. It aborts the job only if the string came from
    /// tandem's `ucc` setting.
    pub fn make_tuning_error(&self, common_module: &CommonModule) -> Error {
        let message = format!("UCC rejects {TUNE_KEY}={}", self.tuning);
        let is_tandem_setting = common_module.options().settings.ucc.iter().any(|(key, _)| key == TUNE_KEY);
        if is_tandem_setting { Error::Setting(message) } else { Error::Unsupported(message) }
    }
}

/// Returns the user's list of transports, which may be `all` or start with `^`, changed to include UCP.
fn add_ucp(list: &str) -> String {
    let list = list.to_lowercase().replace(' ', "");
    let names: Vec<_> = list.trim_start_matches('^').split(',').filter(|name| !["", "ucp"].contains(name)).collect();
    match list.starts_with('^') {
        true if !names.is_empty() => format!("^{}", names.join(",")),
        is_negated if is_negated || names.contains(&"all") => "all".into(),
        _ => [&["ucp"], &*names].concat().join(","),
    }
}

fn parse_collectives(term: &str) -> impl Iterator<Item = &'static str> {
    let is_named = move |name: &&str| term.split([':', ',']).any(|word| word.eq_ignore_ascii_case(name));
    COLLECTIVES.split(' ').filter(is_named)
}

/// UCC rejects overlapping terms, so each collective gets either the user's terms or tandem's.
fn merge_tuning(tuning: &str, version: [u32; 3], mut record_ignored: impl FnMut(&str)) -> String {
    let is_reserved = |name| {
        name == SENTINEL_COLLECTIVE
            || FIXED_TERMS.iter().flat_map(|term| parse_collectives(term)).any(|fixed| fixed == name)
    };
    // A term that names no collective applies to all. If it has an algorithm it is misspelled, and UCC rejects it.
    let covers_all = |term: &str| parse_collectives(term).next().is_none() && !term.contains('@');
    let terms = tuning.split('#').filter(|term| !term.is_empty());
    let (ignored, kept): (Vec<_>, Vec<_>) =
        terms.partition(|term| covers_all(term) || parse_collectives(term).any(is_reserved));
    ignored.into_iter().for_each(&mut record_ignored);
    let is_untuned = |name| kept.iter().flat_map(|term| parse_collectives(term)).all(|tuned| tuned != name);
    let builtin_terms = FIXED_TERMS.iter().chain(DEFAULT_TERMS).filter(|term| parse_collectives(term).all(is_untuned));
    // UCC 1.3 has only one algorithm for allgatherv and for reduce, and rejects a term that selects it.
    let builtin_terms = builtin_terms.filter(|term| {
        version >= [1, 4, 0] || parse_collectives(term).all(|name| name != "allgatherv" && name != "reduce")
    });
    let terms: Vec<_> = builtin_terms.chain(&kept).copied().collect();
    format!("{SENTINEL_COLLECTIVE}:0#{}", terms.join("#"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_list_of_transports_includes_ucp() {
        let lists = ["", "UCP", " Sharp, ucp", "all", "^ucp", "^nccl,ucp"];
        assert_eq!(lists.map(add_ucp), ["ucp", "ucp", "ucp,sharp", "all", "all", "^nccl"]);
    }
}

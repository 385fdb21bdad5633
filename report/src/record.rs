//! The state of a set of ranks, and the files and the text that are made from that of a whole job.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tandem_common_ucx::settings::Settings;

use crate::job::Job;
use crate::message::print_message;
use crate::profile::{Finding, Merge, Profile, list_findings, render_page};
use crate::rank_report::RankReport;
use crate::summary::Summary;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    /// The signal that ended the job.
    signal: Option<i32>,
    /// Empty without `report` and `stats`, so that the size of a record is then bounded.
    ranks: Vec<RankReport>,
    profile: Option<Profile>,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    signal: Option<i32>,
    ranks: &'a [RankReport],
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<ProfileReport<'a>>,
}

#[derive(Serialize)]
struct ProfileReport<'a> {
    findings: Vec<Finding>,
    #[serde(flatten)]
    profile: &'a Profile,
}

impl Merge for Record {
    fn merge_from(&mut self, other: Self) {
        self.signal = self.signal.or(other.signal);
        self.ranks.extend(other.ranks);
        self.profile.merge_from(other.profile);
    }
}

impl Record {
    /// Returns the record of this rank. Any thread may call it.
    pub fn read(&Job { common_module, pml, coll, recorder, rank, .. }: &Job, signal: Option<i32>) -> Self {
        let (settings, waits) = (common_module.settings(), common_module.channel().list_long_waits());
        let waits = if signal.is_some() { waits } else { Vec::new() };
        let format_wait = |(text, peer): &(String, Option<u32>)| {
            peer.map_or_else(|| text.clone(), |peer| format!("{text} for rank {peer}"))
        };
        let report = RankReport {
            rank,
            host: common_module.options().host.clone(),
            counters: common_module.counters(),
            collectives: coll.list_path_counts(),
            unreceived: pml.list_unreceived(),
            waits: waits.iter().map(format_wait).collect(),
        };
        let profile = recorder.map(|recorder| {
            let mut profile = recorder.read_profile();
            profile.add_counters(&report.counters, common_module.worker().has_rdma());
            signal.inspect(|_| profile.add_waits(rank, waits.into_iter().map(|wait| wait.0)));
            profile
        });
        Self { signal, ranks: Vec::from_iter((settings.stats || settings.report.is_some()).then_some(report)), profile }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a record has only serializable fields")
    }

    /// Prints the counters if `stats` is set, and writes the files of `report` and `profile`.
    pub fn output(mut self, settings: &Settings, writes_files: bool) {
        self.ranks.sort_by_key(|report| report.rank);
        let write = |name: &str, path: Option<&Path>, render: &dyn Fn() -> String| {
            if let Some(path) = path.filter(|_| writes_files)
                && let Err(cause) = std::fs::write(path, render())
            {
                print_message(format_args!("cannot write the {name} to {}: {cause}", path.display()));
            }
        };
        if let Some(profile) = &self.profile {
            write("profile", settings.profile.as_deref(), &|| render_page(profile));
        }
        write("report", settings.report.as_deref(), &|| {
            let profile =
                self.profile.as_ref().map(|profile| ProfileReport { findings: list_findings(profile), profile });
            let report = Report { signal: self.signal, ranks: &self.ranks, profile };
            serde_json::to_string_pretty(&report).expect("a report has only serializable fields") + "\n"
        });
        if settings.stats && self.signal.is_none() {
            print_message(Summary(&self.ranks));
        }
    }
}

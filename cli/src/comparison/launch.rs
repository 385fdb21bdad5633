//! Starts one job of a comparison and reads its results.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Plan, Selection, Stack};
use crate::cache;
use crate::openmpi::OpenMpi;
use crate::run::set_parameter;
use crate::workload::catalog::Group;
use crate::workload::{CaseResult, RESULT_PREFIX};

pub struct JobLauncher<'a> {
    openmpi: &'a OpenMpi,
    plan: &'a Plan,
    libmpi: PathBuf,
}

impl<'a> JobLauncher<'a> {
    pub fn new(openmpi: &'a OpenMpi, plan: &'a Plan) -> Result<Self> {
        Ok(Self { openmpi, plan, libmpi: openmpi.query_libmpi_path()? })
    }

    /// Runs one job and calls `record` with the result of each case. Returns the job's report if `stack` is tandem.
    pub fn run(
        &self,
        stack: Stack,
        selection: &Selection,
        mut record: impl FnMut(CaseResult),
    ) -> Result<Option<Value>> {
        // The report goes in the cache, which rank 0 can access from another host too.
        let report =
            tempfile::Builder::new().prefix("report-").tempfile_in(cache::ensure_directory()?)?.into_temp_path();
        let (mut command, probe) = (self.build_command(stack, selection)?, tempfile::NamedTempFile::new()?);
        if self.has_two_bound_ranks(selection.0) {
            command.arg("--latency-probe").arg(probe.path());
        }
        if stack == Stack::Tandem {
            set_parameter(&mut command, "pml_tandem_report", &report);
        }
        let (reader, writer) = std::io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let mut job = command.spawn().context("cannot start mpirun")?;
        drop(command);

        let mut job_output = String::new();
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            match line.split_once(RESULT_PREFIX).and_then(|(_, result)| serde_json::from_str(result).ok()) {
                Some(result) => record(result),
                None => job_output.extend(["\n", &line]),
            }
        }
        let status = job.wait()?;
        ensure!(status.success(), "{} failed on {stack} ({status}){job_output}", selection.0);
        if stack != Stack::Tandem {
            return Ok(None);
        }
        let report = serde_json::from_slice(&fs::read(&report)?);
        report
            .map(Some)
            .with_context(|| format!("the job wrote no report, so it may not have run on tandem{job_output}"))
    }

    fn build_command(&self, stack: Stack, (group, names): &Selection) -> Result<Command> {
        let mut arguments = self.build_placement_arguments(*group);
        arguments.extend([env::current_exe()?.into(), "rank".into(), (&self.libmpi).into(), group.to_string().into()]);
        arguments.extend(names.iter().map(OsString::from).chain(self.plan.quick.then(|| "--quick".into())));
        arguments.extend(self.plan.thread_multiple.then(|| "--thread-multiple".into()));
        arguments.extend(self.get_node_rank_count(*group).map(|_| "--active-pair".into()));

        let mut command = stack.build_command(self.openmpi, arguments)?;
        // mpirun does not run programs as root by default. This program is the one that root is already running.
        command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        Ok(command)
    }

    /// The rank count of `--node`, which does not apply to the groups that need more than two cores.
    fn get_node_rank_count(&self, group: Group) -> Option<u16> {
        self.plan.node_rank_count.filter(|_| !matches!(group, Group::Connections | Group::Threads))
    }

    fn has_two_bound_ranks(&self, group: Group) -> bool {
        self.plan.mpirun_arguments.is_empty()
            && !matches!(group, Group::Connections | Group::Threads)
            && !is_oversubscribed(group)
    }

    /// Returns the mpirun arguments for the ranks' placement and transports.
    fn build_placement_arguments(&self, group: Group) -> Vec<OsString> {
        let is_local = self.plan.mpirun_arguments.is_empty();
        // Shared memory has no connections to count.
        let counts_connections = is_local && group == Group::Connections;
        let mut words = Vec::new();
        if self.plan.tcp || counts_connections {
            words.push("-x UCX_TLS=tcp,self --mca btl self,tcp");
        } else if is_local {
            // Open MPI 5.0 accepts this older name of btl/sm.
            words.push("--mca btl self,vader");
        }
        // With a slot for each rank, the stacks do not yield, as on a node that has a core for each.
        let node =
            self.get_node_rank_count(group).map(|count| format!("-n {count} --host localhost:{count} --bind-to none"));
        if is_local {
            let default =
                if counts_connections { "-n 4 --map-by :oversubscribe" } else { "-n 2 --map-by :oversubscribe" };
            words.push(node.as_deref().unwrap_or(default));
            words.push("--mca mtl ^ofi -x UCX_NET_DEVICES=lo --mca btl_tcp_if_include lo");
            let is_oversubscribed = is_oversubscribed(group);
            words.extend(is_oversubscribed.then_some("--mca mpi_yield_when_idle 1"));
            words.extend((is_oversubscribed && node.is_none() || group == Group::Threads).then_some("--bind-to none"));
        }
        let words = words.iter().flat_map(|options| options.split(' ')).map(OsString::from);
        words.chain(self.plan.mpirun_arguments.iter().cloned()).collect()
    }
}

/// Whether a job of `group` on this host has more busy threads than cores.
fn is_oversubscribed(group: Group) -> bool {
    let busy_thread_count = match group {
        Group::Connections => 4,
        Group::Threads => 8,
        _ => 2,
    };
    thread::available_parallelism().is_ok_and(|cores| cores.get() < busy_thread_count)
}

//! The sets of Open MPI components that are compared.

use std::ffi::OsString;
use std::fmt;
use std::process::Command;

use anyhow::Result;

use crate::openmpi::OpenMpi;
use crate::run::{self, MpirunArguments, Settings, set_parameter};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Stack {
    /// pml/ob1, Open MPI's choice where there is no InfiniBand
    Ob1,
    /// pml/ucx
    Ucx,
    /// pml/ucx and coll/ucc, the pair that tandem replaces
    #[value(name = "ucx+ucc")]
    UcxUcc,
    #[value(skip)]
    Tandem,
}

impl fmt::Display for Stack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Ob1 => "ob1",
            Self::Ucx => "ucx",
            Self::UcxUcc => "ucx+ucc",
            Self::Tandem => "tandem",
        })
    }
}

impl Stack {
    /// Returns `stock_stacks` and then tandem. Without `coll/ucc`, as in most builds of Open MPI 4.1, `ucx` replaces
    /// `ucx+ucc`, which would run the same components under the wrong name.
    pub fn list_available(openmpi: &OpenMpi, stock_stacks: &[Self]) -> Vec<Self> {
        let mut stacks = [stock_stacks, &[Self::Tandem]].concat();
        if let Some(index) = stacks.iter().position(|&stack| stack == Self::UcxUcc).filter(|_| !openmpi.has_coll_ucc())
        {
            eprintln!("tandem: this Open MPI has no coll/ucc, so `ucx` replaces `ucx+ucc`");
            if stacks.contains(&Self::Ucx) { _ = stacks.remove(index) } else { stacks[index] = Self::Ucx }
        }
        stacks
    }

    /// Returns the mpirun command that runs a job on this stack.
    pub fn build_command(self, openmpi: &OpenMpi, arguments: Vec<OsString>) -> Result<Command> {
        if self == Self::Tandem {
            return Ok(run::build_mpirun_command(openmpi, &Settings::default(), MpirunArguments::new(arguments)?)?.0);
        }
        let mut command = openmpi.create_mpirun_command();
        command.args(arguments);
        set_parameter(&mut command, "pml", if self == Self::Ob1 { "ob1" } else { "ucx" });
        set_parameter(&mut command, "pml_ucx_tls", "any");
        set_parameter(&mut command, "pml_ucx_devices", "any");
        set_parameter(&mut command, "coll_ucc_enable", if self == Self::UcxUcc { "1" } else { "0" });
        set_parameter(&mut command, "coll_ucc_priority", "100");
        Ok(command)
    }
}

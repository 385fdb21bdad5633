//! Tests of automatic selection and interface lookup, on device lists and a sysfs tree.
//!
//! `NON_RDMA_HOST` and `CONNECT_X` are recorded. The Elastic Fabric Adapter's names are those that users posted in
//! openucx/ucx#6882 and apache/arrow#12442. The other devices and the sysfs tree are written by hand, in the form that
//! UCX and Linux give them.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use super::*;

/// Each line is a directory, `file = text` or `link -> target`.
const SYSFS_TREE: &str = "
    infiniband/mlx5_0/ports/1
    infiniband/mlx5_0/device/driver -> ../../../bus/pci/drivers/mlx5_core
    infiniband/mlx5_1/ports/1
    infiniband/mlx5_1/device/driver -> ../../../bus/pci/drivers/mlx5_core
    infiniband/mlx4_0/ports/1
    infiniband/mlx4_0/ports/2
    infiniband/mlx4_0/device/driver -> ../../../bus/pci/drivers/mlx4_core
    infiniband/rdmap0s6/device/driver -> ../../../bus/pci/drivers/efa
    infiniband/usnic_0/device/driver -> ../../../bus/pci/drivers/enic
    infiniband/hfi1_0/device/driver -> ../../../bus/pci/drivers/hfi1
    net/bonding_masters = bond0
    net/lo/dev_port = 0
    net/eno1/device/net/eno1
    net/ib0/dev_port = 0
    net/ib0/device/infiniband/mlx5_0
    net/ib1/dev_port = 1
    net/ib1/device/infiniband/mlx4_0
    net/ens2/dev_port = 1
    net/ens2/device/infiniband/mlx5_1
    net/bond0/lower_ens2 -> ../ens2
    net/bond0.7/lower_bond0 -> ../bond0";

fn create_sysfs() -> TempDir {
    let root = TempDir::new().unwrap();
    for line in SYSFS_TREE.trim().lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        let path = root.path().join(words[0]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match words[1..] {
            ["=", text] => fs::write(path, format!("{text}\n")),
            ["->", target] => symlink(target, path),
            _ => fs::create_dir_all(path),
        }
        .unwrap();
    }
    root
}

/// From `ucx_info -p -u t` of UCX 1.22.0, on a host with no RDMA device.
const NON_RDMA_HOST: &str = "\
#
# UCP context
#
#     component 0  :  self
#     component 1  :  tcp
#     component 2  :  sysv
#     component 3  :  posix
#     component 4  :  ib
#     component 5  :  gga
#     component 6  :  rdmacm
#     component 7  :  cma
#
#            md 0  :  component 0  self 
#            md 1  :  component 1  tcp 
#            md 2  :  component 2  sysv 
#            md 3  :  component 3  posix 
#            md 4  :  component 7  cma 
#
#      resource 0  :  md 0  dev 0  flags -- self/memory
#      resource 1  :  md 1  dev 1  flags -- tcp/lo
#      resource 2  :  md 2  dev 0  flags -- sysv/memory
#      resource 3  :  md 3  dev 0  flags -- posix/memory
#      resource 4  :  md 4  dev 0  flags -- cma/memory
#
";

/// What a ConnectX-5 adds under UCX 1.9.0, as posted in openucx/ucx#6406.
const CONNECT_X: &str = "\
#            md 5  :  component 5  mlx5_0
#      resource 6  :  md 5  dev 4  flags -- rc_verbs/mlx5_0:1
#      resource 7  :  md 5  dev 4  flags -- rc_mlx5/mlx5_0:1
#      resource 8  :  md 5  dev 4  flags -- dc_mlx5/mlx5_0:1
#      resource 9  :  md 5  dev 4  flags -- ud_verbs/mlx5_0:1
#      resource 10 :  md 5  dev 4  flags -- ud_mlx5/mlx5_0:1
";

/// Returns the selection for a non-RDMA host with `extra_resources` added, each with its flags.
fn select_with_resources(extra_resources: &[&str], settings: &Settings) -> Selection {
    let lines = extra_resources.iter().map(|resource| format!("#      resource 10 :  md 4  dev 2  flags {resource}\n"));
    decide_selection(
        &parse_resources(&(NON_RDMA_HOST.to_owned() + &lines.collect::<String>()), create_sysfs().path()),
        settings,
    )
}

#[test]
fn tandem_is_selected_on_infiniband_and_roce() {
    let settings = Settings::default();
    let selection =
        decide_selection(&parse_resources(&[NON_RDMA_HOST, CONNECT_X].concat(), create_sysfs().path()), &settings);
    assert_eq!((selection.volunteers, selection.reason.as_str()), (true, "UCX has rc_verbs/mlx5_0:1 (mlx5_core)"));
    assert!(select_with_resources(&["-- ud_verbs/usnic_0:1", "-- rc_verbs/mlx4_0:2"], &settings).volunteers);
}

#[test]
fn tandem_is_not_selected_on_other_networks() {
    for (resources, cause) in [
        (&[][..], "only self/memory, tcp/lo, sysv/memory, posix/memory, cma/memory"),
        (&["-- tcp/ib0", "a- ud_verbs/mlx5_0:1"], "volunteer_transports"),
        (&["-- cuda_copy/cuda", "-- cuda_ipc/cuda"], "volunteer_transports"),
        (&["-- srd/rdmap0s6:1", "-- ud_verbs/rdmap0s6:1"], "drives ud_verbs/rdmap0s6:1 (efa)"),
        (&["-- rc_verbs/rdmap0s6:1"], "(efa)"),
        (&["-- ud_verbs/usnic_0:1"], "(enic)"),
        (&["-- rc_verbs/hfi1_0:1"], "(hfi1)"),
        (&["-- rc_verbs/mlx5_0:1", "-- rocm_copy/rocm_cpy"], "rocm_copy/rocm_cpy, and tandem supports only CUDA"),
    ] {
        let selection = select_with_resources(resources, &Settings::default());
        assert!(!selection.volunteers && selection.reason.contains(cause), "{selection:?}");
    }
}

#[test]
fn a_site_can_change_both_lists() {
    let mut settings = Settings::default();
    settings.set("volunteer_drivers", "^mlx4*,enic").unwrap();
    assert!(select_with_resources(&["-- ud_verbs/rdmap0s6:1"], &settings).volunteers);
    assert!(!select_with_resources(&["-- rc_verbs/mlx4_0:1"], &settings).volunteers);
    settings.set("volunteer_transports", "any").unwrap();
    assert!(select_with_resources(&[], &settings).volunteers);
}

#[test]
fn interface_expands_to_its_rdma_port() {
    let sysfs = create_sysfs();
    let devices =
        |names: &str| format_net_devices(&names.split(',').map(String::from).collect::<Vec<_>>(), sysfs.path());
    assert_eq!(devices("ib0").unwrap(), "mlx5_0:1,ib0");
    assert_eq!(devices("ib1,lo,eno1").unwrap(), "mlx4_0:2,ib1,lo,eno1");
    assert_eq!(devices("bond0.7,ens2").unwrap(), "mlx5_1:1,bond0.7,ens2");
    assert_eq!(devices("mlx4_0,mlx5_0:1").unwrap(), "mlx4_0:1,mlx4_0:2,mlx5_0:1");
    let message = devices("../net/lo").unwrap_err().to_string();
    assert!(message.contains("expected one of bond0, bond0.7, eno1, ens2, ib0, ib1, lo, mlx4_0:1"), "{message}");
}

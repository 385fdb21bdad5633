//! Turns the names of network interfaces into UCX's names of devices.
//!
//! To UCX, `ib0` means only TCP over IPoIB. A user who specifies it expects the underlying RDMA port, such as `mlx5_0:1`.

use std::fs;
use std::path::Path;

use crate::{Error, Result};

/// Returns the sorted names of the subdirectories of `directory`, or an empty list if it does not exist.
fn list_subdirectories(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn list_ports(sysfs: &Path, device: &str) -> Vec<String> {
    list_subdirectories(&sysfs.join("infiniband").join(device).join("ports"))
        .iter()
        .map(|port| format!("{device}:{port}"))
        .collect()
}

/// The RDMA ports under an interface, or under those that a VLAN or bond is built on.
fn list_interface_ports(sysfs: &Path, interface: &str) -> Vec<String> {
    let directory = sysfs.join("net").join(interface);
    let index = fs::read_to_string(directory.join("dev_port")).ok().and_then(|text| text.trim().parse().ok());
    let direct_ports = list_subdirectories(&directory.join("device/infiniband")).into_iter().filter_map(|device| {
        let ports = list_ports(sysfs, &device);
        // A NIC that exposes each port as a separate device may still report a nonzero `dev_port`.
        ports.get(index.unwrap_or(0)).or(ports.first()).cloned()
    });
    let lower = list_subdirectories(&directory);
    let lower = lower.iter().filter_map(|entry| entry.strip_prefix("lower_"));
    direct_ports.chain(lower.flat_map(|interface| list_interface_ports(sysfs, interface))).collect()
}

/// The value of `UCX_NET_DEVICES` for these interfaces. RDMA devices and ports may be named too.
pub fn format_net_devices(names: &[String], sysfs: &Path) -> Result<String> {
    let interfaces = list_subdirectories(&sysfs.join("net"));
    let all_ports: Vec<_> =
        list_subdirectories(&sysfs.join("infiniband")).iter().flat_map(|device| list_ports(sysfs, device)).collect();
    let mut devices = Vec::new();
    for name in names {
        let matching_devices: Vec<_> = if interfaces.contains(name) {
            list_interface_ports(sysfs, name).into_iter().chain([name.clone()]).collect()
        } else {
            all_ports.iter().filter(|port| *port == name || port.starts_with(&format!("{name}:"))).cloned().collect()
        };
        if matching_devices.is_empty() {
            let known = [interfaces, all_ports].concat().join(", ");
            return Err(Error::Setting(format!("invalid value `{name}` for `interface`: expected one of {known}")));
        }
        for device in matching_devices {
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
    }
    Ok(devices.join(","))
}

//! Test hosts implemented as Linux namespaces, and the private network between them.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{check_installed, get_search_path, skip_test};

/// Makes new namespaces a host named `$1`. UCX identifies a host by its boot ID, and Open MPI by its name.
pub(crate) const HOST_SETUP: &str = r#"
    hostname "$1"
    mount -t tmpfs tmpfs /dev/shm
    cat /proc/sys/kernel/random/uuid > /dev/shm/boot_id
    mount --bind /dev/shm/boot_id /proc/sys/kernel/random/boot_id
    rm /dev/shm/boot_id
"#;
const SSH_AGENT: &str = "agent";
const NAMESPACES: [&str; 4] = ["--net", "--uts", "--ipc", "--mount"];

/// A machine with its own name, network, `/dev/shm` and System V segments. It shares files and PIDs with the test.
pub struct Host {
    pub name: String,
    /// Keeps the namespaces alive until its stdin closes, so that they do not outlive a killed test.
    namespace_process: Child,
}

impl Host {
    /// Skips the test and returns `None` if namespaces cannot be created.
    pub fn new(name: &str) -> Option<Self> {
        if !["unshare", "nsenter", "ip"].into_iter().all(check_installed) {
            return None;
        }
        let script = format!("{HOST_SETUP}\nip link set lo up; mount -t sysfs sysfs /sys; echo up; exec cat");
        let namespace_process = Command::new("unshare")
            .args(NAMESPACES)
            .args(["sh", "-ec", &script, "sh", name])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("cannot run unshare");
        let mut host = Self { name: name.to_owned(), namespace_process };
        let mut output = String::new();
        BufReader::new(host.namespace_process.stdout.take()?)
            .read_line(&mut output)
            .expect("cannot read the output of unshare");
        if output.is_empty() {
            host.namespace_process
                .stderr
                .take()?
                .read_to_string(&mut output)
                .expect("cannot read the output of unshare");
            skip_test(&format!("cannot create namespaces (root is required): {}", output.trim()));
            return None;
        }
        Some(host)
    }

    /// Creates a command that runs on this host, in the command's working directory.
    pub fn create_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(self.get_nsenter_options()).arg("--wd=.").arg(program);
        command
    }

    /// Runs a shell script, which must succeed, and returns its output.
    pub fn run_shell(&self, script: &str) -> String {
        let output = self.create_command("sh").args(["-ec", script]).output().expect("cannot run nsenter");
        assert!(output.status.success(), "on {}: {script}\n{}", self.name, String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Lists the existing POSIX and System V shared-memory segments, one per line.
    pub fn list_segments(&self) -> String {
        self.run_shell("ls -A /dev/shm; tail -n +2 /proc/sysvipc/shm")
    }

    fn wait_until(&self, condition: &str) {
        self.run_shell(&format!("for try in $(seq 600); do {condition} && exit; sleep 0.1; done; false"));
    }

    fn get_nsenter_options(&self) -> Vec<String> {
        NAMESPACES.map(String::from).into_iter().chain([format!("--target={}", self.namespace_process.id())]).collect()
    }
}

fn kill_child(child: &mut Child) {
    // Both fail only if the child has already been reaped.
    _ = child.kill();
    _ = child.wait();
}

impl Drop for Host {
    fn drop(&mut self) {
        kill_child(&mut self.namespace_process);
    }
}

/// Hosts `host0`, `host1`, ... and a launch node, connected by two isolated bridges.
///
/// Open MPI's daemons use the control bridge and the ranks use the data bridge, so only tandem can detect a
/// failure of the data link.
pub struct Cluster {
    pub hosts: Vec<Host>,
    launcher: Host,
    relays: Vec<Child>,
    directory: TempDir,
}

impl Cluster {
    pub const DATA_INTERFACE: &str = "data";
    const CONTROL_INTERFACE: &str = "control";

    /// Skips the test and returns `None` if namespaces cannot be created.
    pub fn new(host_count: usize) -> Option<Self> {
        let launcher = Host::new("launcher")?;
        let hosts = (0..host_count).map(|index| Host::new(&format!("host{index}"))).collect::<Option<Vec<_>>>()?;
        for (subnet, interface) in [Self::CONTROL_INTERFACE, Self::DATA_INTERFACE].into_iter().enumerate() {
            let address =
                |node| format!("ip address add 10.77.{subnet}.{node}/24 dev {interface}; ip link set {interface} up");
            launcher.run_shell(&format!("ip link add {interface} type bridge; {}", address(254)));
            for (index, host) in hosts.iter().enumerate() {
                let pid = host.namespace_process.id();
                launcher.run_shell(&format!(
                    "ip link add {interface}{index} up master {interface} type veth peer {interface} netns {pid}"
                ));
                host.run_shell(&address(index + 1));
            }
        }
        let cluster =
            Self { hosts, launcher, relays: Vec::new(), directory: TempDir::new().expect("cannot create a directory") };
        cluster.install_ssh_agent();
        Some(cluster)
    }

    /// Drops all packets on a host's data link. The interface stays up, as after a failure at a remote switch.
    pub fn disconnect_host(&self, host_index: usize) {
        self.launcher.run_shell(&format!("ip link set {}{host_index} nomaster", Self::DATA_INTERFACE));
    }

    /// Drops `percent` percent of the packets that arrive on a host's data link. Requires `nft`.
    pub fn add_packet_loss(&self, host_index: usize, percent: u32) {
        self.hosts[host_index].run_shell(&format!(
            "nft 'add table ip faults; add chain ip faults in {{ type filter hook input priority 0; }};
                  add rule ip faults in iifname {} numgen random mod 100 < {percent} drop'",
            Self::DATA_INTERFACE
        ));
    }

    /// Delays both directions of a host's data link, with jitter. Requires `vde_switch` and `wirefilter`.
    pub fn add_delay(&mut self, host_index: usize, milliseconds: u32) {
        let interface = Self::DATA_INTERFACE;
        self.launcher.run_shell(&format!(
            "ip link add delay{host_index} up type bridge
             ip link set {interface}{host_index} master delay{host_index}
             ip tuntap add tap_in{host_index} mode tap; ip link set tap_in{host_index} up master delay{host_index}
             ip tuntap add tap_out{host_index} mode tap; ip link set tap_out{host_index} up master {interface}"
        ));
        let switch_socket = self.directory.path().join(format!("switch{host_index}")).display().to_string();
        self.start_relay("vde_switch", &["--hub", "--tap", &format!("tap_in{host_index}"), "--sock", &switch_socket]);
        self.launcher.wait_until(&format!("test -S '{switch_socket}/ctl'"));
        let delay = format!("{milliseconds}+{}", milliseconds / 2);
        self.start_relay("wirefilter", &["-v", &format!("{switch_socket}:tap://tap_out{host_index}"), "-d", &delay]);
        self.launcher.wait_until(&format!("bridge link show dev tap_out{host_index} | grep -q forwarding"));
    }

    pub(crate) fn launcher(&self) -> &Host {
        &self.launcher
    }

    pub(crate) fn get_launch_options(&self, rank_counts: &[usize]) -> Vec<String> {
        get_launch_options(self.directory.path(), Self::CONTROL_INTERFACE, rank_counts)
    }

    /// Starts `vde_switch` or `wirefilter`. Both exit when their stdin closes.
    fn start_relay(&mut self, program: &str, args: &[&str]) {
        let mut command = self.launcher.create_command(program);
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        self.relays.push(command.spawn().expect("cannot run nsenter"));
    }

    fn install_ssh_agent(&self) {
        let cases = self
            .hosts
            .iter()
            .map(|host| format!("{}) options='{}';;\n", host.name, host.get_nsenter_options().join(" ")));
        let script = format!(
            "case $1 in\n{}*) exit 255;;\nesac\nshift\nexec nsenter $options sh -c \"$*\"",
            cases.collect::<String>(),
        );
        write_ssh_agent(self.directory.path(), &script);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.relays.iter_mut().for_each(kill_child);
    }
}

/// Writes the replacement for `ssh`: `script` receives a host name and a command.
///
/// Like `ssh`, the agent does not forward the launcher's environment.
pub(crate) fn write_ssh_agent(directory: &Path, script: &str) {
    let (path, script) = (quote_for_shell(get_search_path()), quote_for_shell(script));
    let text = format!(
        "#!/bin/sh\nexec env -i HOME=\"$HOME\" TMPDIR=\"${{TMPDIR:-/tmp}}\" PATH={path} sh -c {script} sh \"$@\"\n"
    );
    let agent = directory.join(SSH_AGENT);
    std::fs::write(&agent, text).expect("cannot write the ssh agent");
    std::fs::set_permissions(&agent, PermissionsExt::from_mode(0o700)).expect("cannot make the ssh agent executable");
}

/// Returns the `mpirun` options that start `rank_counts[i]` ranks on `host{i}` through the ssh agent in `directory`.
pub(crate) fn get_launch_options(directory: &Path, control_interface: &str, rank_counts: &[usize]) -> Vec<String> {
    let slots: Vec<_> = rank_counts.iter().enumerate().map(|(index, count)| format!("host{index}:{count}")).collect();
    let agent = directory.join(SSH_AGENT).display().to_string();
    let (option, names) = match crate::is_openmpi_4() {
        true => ("--mca", ["plm_rsh_agent", "plm_rsh_no_tree_spawn", "oob_tcp_if_include"]),
        false => ("--prtemca", ["plm_ssh_agent", "plm_ssh_no_tree_spawn", "prte_if_include"]),
    };
    let settings =
        names.into_iter().zip([&*agent, "1", control_interface]).flat_map(|(name, value)| [option, name, value]);
    settings.chain(["--host", &slots.join(",")]).map(String::from).collect()
}

/// Quotes `word` for `sh`.
pub(crate) fn quote_for_shell(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

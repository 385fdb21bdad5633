//! A QEMU guest with a Soft-RoCE device, in which jobs use real verbs without RDMA hardware.
//!
//! The guest has no NIC. It mounts this machine's file system read-only, so it runs the same executables.
//! `tests/guest/build` creates its kernel and initramfs, and `tests/guest/init` executes the scripts sent from here.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::Duration;

use tempfile::TempDir;

use crate::hosts::{HOST_SETUP, get_launch_options, quote_for_shell, write_ssh_agent};
use crate::running::{ExpectedReport, RANKS_LOG, read_output};
use crate::{Job, Outcome, acquire_job_lock, check_installed, get_output_directory, skip_test};

/// The mount point, in the guest, of the directory that both machines can write.
const SHARED_MOUNT: &str = "/run/shared";
/// The interface below the Soft-RoCE device. It is a dummy, so packets are only looped back.
const INTERFACE: &str = "roce0";
/// Several times what an emulated job takes on a busy machine, so that only a hang reaches it.
const JOB_TIMEOUT: Duration = Duration::from_secs(300);

/// Selects verbs between hosts, and opens `btl/uct` as Open MPI does by default on a Mellanox host.
const VERBS_ENV: [(&str, &str); 8] = [
    ("UCX_TLS", "rc_verbs,ud_verbs,sm,self"),
    ("UCX_NET_DEVICES", "rxe0:1"),
    ("OMPI_MCA_btl", "self,sm,uct"),
    ("OMPI_MCA_btl_uct_memory_domains", "rxe0"),
    // The default admits only devices named `mlx*`.
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    ("OMPI_MCA_pml_tandem_volunteer_drivers", "any"),
    ("TANDEM_CACHE", "/run/cache"),
    ("TMPDIR", "/run/tmp"),
];

/// The running guest, which all tests of a process share because booting is slow.
pub struct Guest {
    console: Mutex<Console>,
    shared_directory: PathBuf,
    _job_lock: File,
}

struct Console {
    input: std::io::PipeWriter,
    output_lines: mpsc::Receiver<String>,
}

impl Guest {
    /// Boots the guest on first use. Skips the test and returns `None` if a prerequisite is missing.
    pub fn get() -> Option<&'static Self> {
        static GUEST: LazyLock<Guest> = LazyLock::new(Guest::boot);
        if !cfg!(target_arch = "x86_64") {
            skip_test("the guest runs this machine's executables, which must be x86-64");
            return None;
        }
        if !get_image_directory().join("initramfs").exists() {
            skip_test("the guest image is missing; run tests/guest/build");
            return None;
        }
        ["qemu-system-x86_64", "setpriv", "unshare", "ip", "rdma"].into_iter().all(check_installed).then(|| &*GUEST)
    }

    /// Runs `job` with `rank_counts[i]` consecutive ranks on the guest's host `i`.
    ///
    /// Checks the outcome as [`Job::run_passing`] does, and that the RDMA device sent packets.
    #[track_caller]
    pub fn run_passing(&self, job: &Job, rank_counts: &[usize]) -> Outcome {
        self.run_passing_with_shm_size(job, rank_counts, "50%")
    }

    /// [`Guest::run_passing`] on hosts whose `/dev/shm` has the tmpfs size `shm_size`, such as `4k`.
    #[track_caller]
    pub fn run_passing_with_shm_size(&self, job: &Job, rank_counts: &[usize], shm_size: &str) -> Outcome {
        let (directory, guest_directory) = self.create_directory();
        // Each host gets new namespaces for each job, except that all share the network and the RDMA device.
        let host_script = format!("{HOST_SETUP}\nmount -o remount,size={shm_size} /dev/shm; shift; eval \"$*\"");
        let agent = format!("exec unshare --uts --ipc --mount sh -ec {} sh \"$@\"", quote_for_shell(host_script));
        write_ssh_agent(directory.path(), &agent);

        let job = VERBS_ENV.iter().fold(job.clone(), |job, (name, value)| job.env(name, value));
        // The guest has two emulated cores, which its network stack also needs.
        let job = job.env("OMPI_MCA_mpi_yield_when_idle", 1);
        let job = job.on_hosts(rank_counts.iter().sum(), get_launch_options(&guest_directory, INTERFACE, rank_counts));
        let command_line = to_shell_command(&job.to_command(Some(&guest_directory.join(RANKS_LOG))));
        let script = format!(
            "counter=/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts
             initial_count=$(cat $counter)
             timeout --verbose --kill-after=10 {} {command_line}
             echo rdma_packet_count $(($(cat $counter) - initial_count))",
            JOB_TIMEOUT.as_secs()
        );
        let status = self.run_script(directory.path(), &script);

        let outcome =
            Outcome::read(ExpectedReport::from_job(&job), status, command_line, directory.path()).assert_passed();
        outcome.assert_that(outcome.get_measurement("rdma_packet_count") > 0.0, "the RDMA device sends packets");
        outcome
    }

    fn boot() -> Self {
        // The lock is held until the process exits. It also protects the shared directory, which is never dropped.
        let job_lock = acquire_job_lock();
        let shared_directory = get_output_directory().join("guest");
        _ = fs::remove_dir_all(&shared_directory);
        fs::create_dir(&shared_directory).expect("cannot create the guest's shared directory");

        let mut console = Console::start_qemu(&shared_directory);
        console.read_exit_status();
        let guest = Self { console: Mutex::new(console), shared_directory, _job_lock: job_lock };

        let (directory, _) = guest.create_directory();
        let script = format!(
            "hostname localhost
             ip link set lo up
             ip link add {INTERFACE} mtu 9000 up type dummy
             ip address add 10.77.0.1/24 dev {INTERFACE}
             rdma link add rxe0 type rxe netdev {INTERFACE}"
        );
        let status = guest.run_script(directory.path(), &script);
        let output = read_output(directory.path());
        assert!(status.success(), "cannot create the Soft-RoCE device ({status}):\n{output}");
        guest
    }

    /// Creates a subdirectory of the shared directory, and also returns its path in the guest.
    fn create_directory(&self) -> (TempDir, PathBuf) {
        let directory = TempDir::new_in(&self.shared_directory).expect("cannot create a job directory");
        let guest_directory =
            Path::new(SHARED_MOUNT).join(directory.path().file_name().expect("the directory has no name"));
        (directory, guest_directory)
    }

    /// Runs `script` under `sh -e` in `directory`, whose launcher log receives the output.
    fn run_script(&self, directory: &Path, script: &str) -> ExitStatus {
        fs::write(directory.join("script"), script).expect("cannot write the guest's script");
        let mut console = self.console.lock().expect("the guest stopped responding in another test");
        writeln!(console.input, "{}", directory.file_name().expect("the directory has no name").display())
            .expect("QEMU exited");
        console.read_exit_status()
    }
}

impl Console {
    fn start_qemu(shared_directory: &Path) -> Self {
        // QEMU's option syntax escapes a comma by doubling it.
        let shared_path = shared_directory.display().to_string().replace(',', ",,");
        let (input_reader, input) = std::io::pipe().expect("cannot create a pipe");
        let mut command = Command::new("setpriv");
        command
            .args(["--pdeathsig", "KILL", "qemu-system-x86_64"])
            .args("-accel tcg -cpu max -smp 2 -m 4G -nodefaults -nic none -display none -no-reboot".split(' '))
            .args(["-serial", "stdio", "-kernel", "kernel", "-initrd", "initramfs"])
            .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off secretmem.enable=1"])
            .args(["-virtfs", "local,mount_tag=root,path=/,security_model=none,readonly=on,multidevs=remap"])
            .args(["-virtfs", &format!("local,mount_tag=shared,path={shared_path},security_model=none")])
            .current_dir(get_image_directory())
            .stdin(input_reader)
            .stdout(Stdio::piped());
        let (sender, output_lines) = mpsc::channel();
        // The parent-death signal is sent when the spawning thread exits, so that must not be a test's thread.
        std::thread::spawn(move || {
            let mut qemu = command.spawn().expect("cannot start QEMU");
            for line in BufReader::new(qemu.stdout.take().expect("stdout is piped")).split(b'\n').map_while(Result::ok)
            {
                _ = sender.send(String::from_utf8_lossy(&line).into_owned());
            }
            _ = qemu.wait();
        });
        Self { input, output_lines }
    }

    /// Waits for the line that the guest prints after booting and after each script.
    fn read_exit_status(&mut self) -> ExitStatus {
        let mut output = String::new();
        loop {
            match self.output_lines.recv_timeout(2 * JOB_TIMEOUT) {
                Ok(line) => match line.trim().strip_prefix("exit status ").and_then(|code| code.parse::<i32>().ok()) {
                    Some(code) => return ExitStatus::from_raw(code << 8),
                    None => output += &(line + "\n"),
                },
                Err(error) => panic!("the guest printed no exit status ({error}); console output:\n{output}"),
            }
        }
    }
}

fn get_image_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/guest")
}

fn to_shell_command(command: &Command) -> String {
    let variables =
        command.get_envs().filter_map(|(name, value)| Some(format!("{}={}", name.display(), quote_for_shell(value?))));
    let words = [command.get_program()].into_iter().chain(command.get_args()).map(quote_for_shell);
    ["env".to_owned()].into_iter().chain(variables).chain(words).collect::<Vec<_>>().join(" ")
}

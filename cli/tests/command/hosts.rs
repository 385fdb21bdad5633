//! What `tandem run` sets for a job that spans hosts. A mock mpirun prints the variables, so no host is contacted.

use std::process::Command;

use crate::user::{CommandAssertions, User};

const ANY: &str = "tls=any devices=any";
const ONE_HOST: &str = "tls=any devices=";

fn create_user() -> User {
    let user = User::new();
    user.write_script(
        "bin/mpirun",
        r#"[ "$1" = --version ] && exec echo 'mpirun (Open MPI) 5.0.11'
        echo "tls=$OMPI_MCA_opal_common_ucx_tls devices=$OMPI_MCA_opal_common_ucx_devices""#,
    );
    user.write("two", "# comment\na slots=2\nuser@b slots=2\n");
    user.write("one", "a slots=2 # b\n#c\na\n^d\n");
    user
}

#[track_caller]
fn assert_output(command: &mut Command, expected: &str) {
    assert_eq!(command.assert_success().stdout.trim(), expected, "{command:?}");
}

#[test]
fn osc_ucx_accepts_any_device_only_if_the_arguments_name_several_hosts() {
    let user = create_user();
    user.write("two-ranks", "rank 0=a slot=0\nrank 1 = b slot=0\n");
    user.write("one-rank", "rank 0=a slot=0\nrank 1=a slot=1\n");
    user.write("contexts", "# comment\n-H a -n 1 x\n--host b -n 1 y\n");
    for arguments in [
        "--host a,b x",
        "-H a:2,localhost:2 x",
        "-H a x : -host b y",
        "--hostfile two x",
        "--machinefile=one,two x",
        "--rankfile two-ranks x",
        "--map-by rankfile:FILE=two-ranks x",
        "--default-hostfile two x",
        "--prtemca prte_default_hostfile two x",
        "--app contexts",
    ] {
        assert_output(&mut user.tandem(&format!("run {arguments}")), ANY);
    }
    let local_names = format!("-H localhost,127.0.0.1,{}:2 x", rustix::system::uname().nodename().to_string_lossy());
    for arguments in ["x --host a,b", "-H a:2,a x", "--hostfile one x", "--rankfile one-rank x", &local_names] {
        assert_output(&mut user.tandem(&format!("run {arguments}")), ONE_HOST);
    }
}

#[test]
fn allocations_and_default_hostfiles_apply_unless_the_arguments_name_hosts() {
    let user = create_user();
    for (variable, two_hosts, one_host) in [
        ("SLURM_JOB_NODELIST", "node[1-2]", "node1"),
        ("LSB_HOSTS", "a a b", "a a"),
        ("PBS_NODEFILE", "two", "one"),
        ("PE_HOSTFILE", "two", "one"),
        ("PRTE_MCA_prte_default_hostfile", "two", "one"),
    ] {
        assert_output(user.tandem("run x").env(variable, two_hosts), ANY);
        assert_output(user.tandem("run x").env(variable, one_host), ONE_HOST);
        assert_output(user.tandem("run -H a x").env(variable, two_hosts), ONE_HOST);
    }
    user.write("etc/prte-default-hostfile", "a\nb\n");
    assert_output(&mut user.tandem("run x"), ANY);
}

#[test]
fn user_values_of_the_ucx_parameters_are_not_overridden() {
    let user = create_user();
    assert_output(&mut user.tandem("run -H a,b --mca osc_ucx_tls rc x"), "tls= devices=any");
    assert_output(user.tandem("run -H a,b x").env("OMPI_MCA_opal_common_ucx_devices", "d"), "tls=any devices=d");
    user.write("tune", "-x A=1 --mca pml_ucx_devices mlx5\n");
    assert_output(&mut user.tandem("run -H a,b --tune tune x"), "tls=any devices=mlx5");
    user.write("etc/openmpi-mca-params.conf", "# osc_ucx_devices = d\npml_ucx_tls = ud\n");
    assert_output(&mut user.tandem("run -H a,b x"), "tls=ud devices=any");
    user.write(".openmpi/mca-params.conf", "opal_common_ucx_tls = rc\n");
    assert_output(&mut user.tandem("run -H a,b x"), "tls= devices=any");
}

#[test]
fn files_with_a_comment_that_is_not_utf8_are_read() {
    let user = create_user();
    std::fs::write(user.path("latin1-hosts"), b"# M\xfcller\na\nb\n").unwrap();
    std::fs::write(user.path("latin1-tune"), b"# M\xfcller\n--mca pml_ucx_devices mlx5\n").unwrap();
    assert_output(&mut user.tandem("run --hostfile latin1-hosts --tune latin1-tune x"), "tls=any devices=mlx5");
}

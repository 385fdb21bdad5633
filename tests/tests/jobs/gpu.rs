//! Device buffers, on a mock of the CUDA driver whose memory faults when the CPU accesses it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tandem_tests::{Cluster, Host, Job, OPEN_MPI, Transport, get_tandem_path, program, skip_test};
use tempfile::TempDir;

const STREAM: &str = "OMPI_MCA_pml_tandem_stream";
const OTHER_VENDOR_ERROR: &str = "it is in rocm memory, and tandem supports only CUDA memory";
const CONTEXT_CREATED: &str = "CUDA mock: created a context on device";

/// The directory in which the mock is `libcuda.so.1`, and the program that is linked to it.
static MOCK_AND_PROGRAM: LazyLock<(PathBuf, PathBuf)> = LazyLock::new(|| {
    let (tests, directory) = (Path::new(env!("CARGO_MANIFEST_DIR")), program::build_cuda_mock());
    let (header, mock) = (tests.join("../capi/include"), directory.join("libcuda.so.1"));
    let flags = ["-I", header.to_str().unwrap(), "-lmpi", "-ldl", mock.to_str().unwrap()];
    let program = program::build_program("cc", &tests.join("programs/gpu.c"), &program::C_FLAGS, &flags);
    (directory, program)
});

/// A program that is not linked to the driver.
static UNLINKED_PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs/gpu_unlinked.c");
    program::build_program("cc", &source, &program::C_FLAGS, &["-rdynamic", "-lmpi", "-ldl"])
});

fn create_job_without_flag(cases: &[&str]) -> Job<'static> {
    create_mock_job(&MOCK_AND_PROGRAM.1, cases)
}

/// UCX's CUDA code is disabled unless a test enables it. Open MPI's runs with `--cuda`, if it has any.
fn create_mock_job(program: &Path, cases: &[&str]) -> Job<'static> {
    Job::from_executable(program)
        .args(cases)
        .env("LD_LIBRARY_PATH", MOCK_AND_PROGRAM.0.display())
        .env("UCX_MODULES", "^cuda")
        .env("OMPI_MCA_mca_base_component_show_load_errors", "none")
        .env("CUDA_VISIBLE_DEVICES", "0,1,2")
}

fn create_job(cases: &[&str]) -> Job<'static> {
    create_job_without_flag(cases).options(["--cuda"])
}

/// UCX has its CUDA transport, and is passed the program's device buffers.
fn create_ucx_job(cases: &[&str]) -> Job<'static> {
    create_job(cases).env("UCX_MODULES", "all").env("UCX_MEMTYPE_CACHE", "n").env("UCX_TLS", "sm,self,cuda_copy")
}

fn ucx_has_cuda() -> bool {
    let has_cuda = OPEN_MPI.join("lib/ucx/libuct_cuda.so.0").exists();
    if !has_cuda {
        skip_test("there is no UCX with CUDA in Open MPI's prefix");
    }
    has_cuda
}

#[test]
fn messages_never_access_device_memory_from_the_cpu() {
    create_job(&[
        "messages",
        "send_modes",
        "small_blocking_calls",
        "blocking_buffered_send",
        "cancelled_and_truncated",
        "layouts",
        "absolute_addresses",
    ])
    .args(["separate_allocations", "thread_without_context", "reset", "thread_without_context"])
    .run_passing_on([2]);
}

#[test]
fn ucp_transfers_device_memory_between_hosts() {
    if !ucx_has_cuda() {
        return;
    }
    let cases = ["messages", "layouts", "blocking_buffered_send", "cancelled_and_truncated", "thread_without_context"];
    let job = create_job(&cases).args(["stream_legacy"]).env(STREAM, "legacy").env("UCX_MODULES", "all");
    // With its memory type cache enabled, UCX misses allocations, because the mock has no libcudart for its hooks.
    for cache in ["try", "n"] {
        let job = job.clone().env("UCX_TLS", "tcp,self,cuda_copy").env("UCX_MEMTYPE_CACHE", cache);
        let outcome = job.run_passing();
        let rank = &outcome.report().ranks[0];
        outcome.assert_that(rank.messages.ucp > 0, "UCP carries large device messages");
        let copies = rank.other["fallbacks"].to_string().contains("UCX gets copies");
        outcome.assert_that(copies == (cache == "try"), "UCX gets copies only if it misses allocations");
    }
}

#[test]
fn ucx_detects_memory_type_if_open_mpi_has_no_accelerator() {
    if ucx_has_cuda() {
        let job = create_job_without_flag(&["messages", "thread_without_context"]).env("CONTEXT_FIRST", 1);
        job.env("UCX_MODULES", "all").env("UCX_TLS", "sm,self,cuda_copy").run_passing();
        create_mock_job(&UNLINKED_PROGRAM, &["rocm_known_to_ucx"])
            .env("UCX_MODULES", "all")
            .run()
            .assert_failed_with(&[OTHER_VENDOR_ERROR]);
    }
}

#[test]
fn device_memory_of_another_vendor_is_rejected() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("programs/accelerator_mock.c");
    let (component, directory) =
        (program::build_program("cc", &source, &["-shared", "-fPIC"], &[]), TempDir::new().unwrap());
    std::fs::copy(component, directory.path().join("mca_accelerator_rocm.so")).unwrap();
    let path = format!("{}:SYSTEM_DEFAULT", directory.path().display());
    let job = Job::from_executable(&*UNLINKED_PROGRAM)
        .env("OMPI_MCA_mca_base_component_path", path)
        .env("OMPI_MCA_accelerator", "rocm");
    job.clone().args(["rocm_unified"]).run_passing();
    for case in ["rocm_send", "rocm_receive", "rocm_collective", "rocm_local"] {
        job.clone().args([case]).run().assert_failed_with(&[OTHER_VENDOR_ERROR]);
    }
}

#[test]
fn driver_can_be_loaded_after_mpi_init() {
    let Some(host) = Host::new("gpu") else { return };
    host.run_shell("mount -t tmpfs tmpfs /proc/driver; mkdir -p /proc/driver/nvidia/gpus");
    create_mock_job(&UNLINKED_PROGRAM, &["driver_loaded_late"])
        .env("OMPI_MCA_accelerator", "null")
        .on_host(&host)
        .run_passing();
}

#[test]
fn transfer_failure_on_one_rank_aborts_the_job() {
    if !ucx_has_cuda() {
        return;
    }
    let job = create_ucx_job(&["failing_transfer"]).env("UCX_TLS", "tcp,self,cuda_copy");
    // That setting also removes the protocols for packed and for forced eager host data, which start-up would use.
    let without_protocol = job.clone().env("UCX_MEMTYPE_COPY_ENABLE", "n");
    let without_protocol = without_protocol.env("OMPI_MCA_pml_tandem_tcp_pack_limit", 0).env("UCX_RNDV_THRESH", "auto");
    without_protocol.run().assert_failed_with(&["UCX failed on rank 0, in a transfer with rank 1"]);
    without_protocol.env("FROM_HOST", 1).run().assert_failed_with(&["in UCX, cannot find remote protocol"]);
    // UCX would ignore the first failure, and hang after the second.
    for (failing, stall, cause) in
        [("cuMemcpyAsync", 0, "in UCX, cuMemcpyAsync"), ("cuEventQuery cuStreamQuery", 1, "cuStreamQuery")]
    {
        for rank in 0..2 {
            let job = job.clone().env("FAILING", failing).env("FAILING_RANK", rank).env("STALL", stall);
            // The stalled rank's progress thread would complete the transfer.
            let job = job.env("OMPI_MCA_pml_tandem_progress_thread", 1 - stall);
            job.run().assert_failed_with(&["cannot transfer a GPU buffer", cause]);
            let on_node = create_job(&["failing_transfer"]).env("FAILING", failing).env("FAILING_RANK", rank);
            on_node.run().assert_failed_with(&["cannot transfer a GPU buffer", "failed: illegal address"]);
        }
    }
}

#[test]
fn rank_without_gpu_exchanges_messages_with_device_buffers() {
    let hide_gpu_wrapper = ["sh", "-c", r#"[ "$PMIX_RANK" = 0 ] || export CUDA_VISIBLE_DEVICES=; exec "$@""#, "sh"];
    for transports in ["sm,self,cuda_copy", "tcp,self,cuda_copy"].into_iter().filter(|_| ucx_has_cuda()) {
        create_ucx_job(&["only_rank_zero_has_gpu"]).env("UCX_TLS", transports).wrapper(hide_gpu_wrapper).run_passing();
    }
}

#[test]
fn many_small_blocks_need_few_driver_calls() {
    let outcome = create_job(&["many_small_blocks"]).run_passing();
    outcome.assert_that(outcome.report().ranks[0].translations == 3, "host and device share each type's plan");
}

#[test]
fn simple_copies_replace_rejected_2d_copies() {
    create_job(&["layouts", "separate_allocations"])
        .env("MOCK_REJECTS_2D_COPIES", "all")
        .env("MOCK_REJECTS_BATCHES", 1)
        .run_passing();
}

#[test]
fn pitch_that_is_rejected_within_the_device_needs_few_copies() {
    let cases = ["strided_message_needs_few_copies", "packing", "separate_allocations"];
    create_job(&cases).env("MOCK_REJECTS_2D_COPIES", "device").run_passing();
}

#[test]
fn pack_functions_accept_every_memory_type_and_keep_data_on_the_device() {
    let outcome = create_job(&["packing_stays_on_device", "packing"]).run_passing();
    outcome.assert_that(outcome.report().ranks[0].packed_bytes > 0, "tandem packs the buffers");
}

#[test]
fn transfers_work_if_no_staging_memory_can_be_allocated() {
    let cases = ["allocate_slots", "inject_driver_failure", "send_modes", "packing", "device_window"];
    let outcome = create_job(&cases).env("FAILING", "cuMemAlloc_v2 cuMemHostAlloc").run_passing();
    let fallbacks = outcome.report().ranks[0].other["fallbacks"].to_string();
    outcome.assert_that(fallbacks.contains("no device staging memory"), "the report names the cause");
}

#[test]
fn no_ipc_mapping_retains_freed_memory() {
    create_job(&["freed_memory_is_released"]).run_passing();
    if ucx_has_cuda() {
        // A single device, because the mock has no NVML for UCX to find the links between several.
        let job = create_ucx_job(&["freed_memory_is_released"]).env("CUDA_VISIBLE_DEVICES", 0);
        job.env("UCX_TLS", "tcp,self,cuda_copy,cuda_ipc").run_passing();
    }
}

#[test]
fn host_buffers_keep_overlap_and_eager_sends() {
    let mut jobs = vec![create_job(&[]), create_job(&["host_send_is_eager"]).transport(Transport::Tcp)];
    if ucx_has_cuda() {
        jobs.push(create_ucx_job(&["host_send_is_eager"]).env("UCX_TLS", "tcp,self,cuda_copy"));
    }
    for job in jobs {
        let outcome = job.args(["host_transfers_overlap"]).run_passing();
        outcome.assert_that(outcome.report().ranks[1].progress_thread.transfers > 0, "the progress thread receives");
    }
}

#[test]
fn large_host_collectives_take_the_same_paths_as_without_a_gpu() {
    for (transport, fast_path) in [(Transport::Default, "segment"), (Transport::Tcp, "ucc")] {
        let job = create_job(&["large_collectives"]).env("DEVICE_RANKS", 0).rank_count(3).transport(transport);
        let [with_gpu, without_gpu] = [job.clone(), job.env("CUDA_VISIBLE_DEVICES", "")].map(|job| {
            let collectives = job.run_passing().report().ranks.swap_remove(0).collectives;
            collectives.into_iter().map(|entry| (entry.name, entry.path, entry.calls)).collect::<Vec<_>>()
        });
        assert_eq!(with_gpu, without_gpu);
        assert!(with_gpu.iter().any(|(name, path, _)| name == "allgather" && path == fast_path), "{with_gpu:?}");
    }
}

#[test]
fn large_collectives_match_if_one_rank_passes_device_buffers() {
    let job = create_job(&["large_collectives"]).env("DEVICE_RANKS", 0b010).rank_count(3);
    job.run_passing();
    if let Some(cluster) = Cluster::new(2).filter(|_| ucx_has_cuda()) {
        let job = job.env("UCX_MODULES", "all").env("UCX_TLS", "sm,tcp,self,cuda_copy");
        job.on_cluster(&cluster, &[2, 1]).run_passing();
    }
}

#[test]
fn large_messages_and_collectives_use_ipc() {
    create_job(&["no_host_staging", "large_messages"]).run_passing();
    create_job(&["no_host_staging"]).rank_count(3).run_passing();
}

#[test]
fn device_selected_after_mpi_init_needs_no_host_staging() {
    let job = create_job_without_flag(&["create_context", "no_host_staging"]);
    job.run_passing();
    if ucx_has_cuda() {
        let job = job.env("UCX_MODULES", "all").env("UCX_TLS", "tcp,self,cuda_copy");
        job.env("UCX_MEMTYPE_CACHE", "n").run_passing();
    }
}

#[test]
fn messages_use_shared_memory_if_ipc_fails() {
    for function in ["cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2"] {
        let cases = ["inject_driver_failure", "large_messages", "cancelled_and_truncated"];
        let outcome = create_job(&cases).env("FAILING", function).run_passing();
        let fallbacks = outcome.report().ranks[0].other["fallbacks"].to_string();
        outcome.assert_that(fallbacks.contains(function), "the report names the call that failed");
    }
}

#[test]
fn staging_in_host_memory_is_pipelined() {
    create_job(&["pipelined_staging"]).run_passing_on([2]);
}

#[test]
fn fragments_of_device_messages_arrive_in_order_between_hosts() {
    let job = create_job(&["messages", "send_modes", "cancelled_and_truncated", "cancelled_send", "large_collectives"]);
    // UCP sends a fragment of the first size eagerly, and one of the second by rendezvous.
    for size in ["20001", "300k"] {
        job.clone().transport(Transport::Tcp).env("OMPI_MCA_pml_tandem_device_network_fragment", size).run_passing();
    }
}

#[test]
fn pinned_staging_memory_is_limited() {
    create_job(&["pinned_memory_limit"]).rank_count(1).run_passing();
}

#[test]
fn transfers_do_not_invalidate_a_stream_capture() {
    create_job(&["during_stream_capture"]).run_passing();
    if ucx_has_cuda() {
        create_ucx_job(&["during_stream_capture"]).env("UCX_TLS", "tcp,self,cuda_copy").run_passing();
    }
}

#[test]
fn windows_and_their_operands_can_be_in_device_memory() {
    for outcome in create_job(&["device_window", "device_accumulate"]).run_passing_on([2]) {
        outcome.assert_that(outcome.report().ranks[0].one_sided.commands > 0, "tandem runs the operations");
    }
}

#[test]
fn window_can_be_in_device_memory_with_osc_ucx() {
    if ucx_has_cuda() {
        create_ucx_job(&["device_window"])
            .env("OMPI_MCA_osc", "ucx")
            .env("UCX_TLS", "sm,tcp,self,cuda_copy")
            .env("OMPI_MCA_opal_common_ucx_tls", "any")
            .env("OMPI_MCA_opal_common_ucx_devices", "any")
            .run_passing();
    }
}

#[test]
fn collectives_mix_host_and_device_ranks() {
    create_job(&["collectives", "local_reductions"]).run_passing_on([3]);
    // With host buffers, two ranks of a node complete a small call without a request.
    create_job(&["collectives"]).run_passing();
}

#[test]
fn cuda_context_is_created_before_ucp_context() {
    let outcome = create_job(&["context_by_rank", "absolute_addresses"])
        .rank_count(1)
        .env("UCX_LOG_LEVEL", "debug")
        .run_passing();
    let (context, ucx) = (outcome.output.find(CONTEXT_CREATED), outcome.output.find("created ucp context"));
    outcome.assert_that(context.is_some() && context < ucx, "the CUDA context is created before UCX's");
}

#[test]
fn ranks_are_mapped_round_robin_to_visible_devices() {
    create_job(&["context_by_rank"]).rank_count(3).env("CUDA_VISIBLE_DEVICES", "5,3").run_passing();
}

#[test]
fn existing_context_is_kept() {
    create_job(&["context_kept"]).env("CONTEXT_FIRST", 1).run_passing();
}

#[test]
fn device_buffers_work_without_cuda_flag_which_creates_no_context() {
    create_job_without_flag(&["no_context", "create_context", "send_modes", "replaced_buffers"]).run_passing();
}

#[test]
fn cuda_flag_is_harmless_without_gpu() {
    Job::new("ring").options(["--cuda"]).env("CUDA_VISIBLE_DEVICES", "").run_passing();
}

#[test]
fn no_pointer_is_queried_without_gpu() {
    // If the kernel has a GPU driver, the program could still make a GPU visible.
    if Path::new("/dev/nvidiactl").exists() {
        return skip_test("this machine has a GPU");
    }
    create_job(&["no_pointer_queries"]).env("CUDA_VISIBLE_DEVICES", "").run_passing();
}

#[test]
fn host_buffers_are_queried_only_on_first_use() {
    create_job_without_flag(&["host_buffers_are_queried_once"]).run_passing();
    create_job(&["absolute_addresses", "host_buffers_are_queried_once"]).run_passing();
}

#[test]
fn send_after_memcpy_transfers_the_new_data() {
    create_job(&["send_after_memcpy"]).run_passing();
    create_job_without_flag(&["create_context", "send_after_memcpy"]).run_passing();
    let cases = ["inject_driver_failure", "create_context", "send_after_memcpy"];
    create_job_without_flag(&cases).env("FAILING", "cuCtxSetFlags").run_passing();
}

#[test]
fn cuda_flag_sets_opal_cuda_support_only_if_built_with_cuda() {
    for built in [true, false] {
        let prefix = TempDir::new().unwrap();
        let bin = prefix.path().join("bin");
        std::fs::create_dir(&bin).unwrap();
        let ompi_info_script = format!("echo mca:opal:base:param:opal_built_with_cuda_support:value:{built}");
        // A child process writes the scripts, because a file that this process has open for writing could not be run.
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        for (name, script) in
            [("mpirun", "echo 'mpirun (Open MPI) 5.0.9'; /usr/bin/env"), ("ompi_info", &ompi_info_script)]
        {
            assert!(Command::new("sh").args(["-c", write]).arg(bin.join(name)).arg(script).status().unwrap().success());
        }
        let output = Command::new(get_tandem_path()).args(["run", "--cuda", "app"]).env("PATH", bin).output().unwrap();
        let variables = String::from_utf8_lossy(&output.stdout);
        assert!(variables.contains("OMPI_MCA_pml_tandem_cuda=1"), "{output:?}");
        assert_eq!(variables.contains("OMPI_MCA_opal_cuda_support=1"), built);
    }
}

#[test]
fn operations_wait_for_the_configured_stream() {
    create_job(&["stream_ready"]).run_passing();
    create_job(&["stream_legacy"]).env(STREAM, "Legacy").run_passing_on([3]);
    create_job(&["stream_per_thread", "stream_of_another_thread"]).env(STREAM, "per-thread").run_passing();
}

#[test]
fn c_api_table_accepts_streams_and_device_memory() {
    create_job(&["stream_given", "table_on_device"]).run_passing();
}

#[test]
fn info_reports_whether_a_gpu_is_usable() {
    for (visible, enabled, reason) in [("0,1", true, "2 GPU"), ("", false, "no device")] {
        let mut info = Command::new(get_tandem_path());
        info.args(["info", "--json"]).env("LD_LIBRARY_PATH", &MOCK_AND_PROGRAM.0).env("UCX_MODULES", "^cuda");
        let output = info.env("CUDA_VISIBLE_DEVICES", visible).output().unwrap();
        let gpu = &serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["gpu"];
        assert!(gpu["enabled"] == enabled && gpu["reason"].as_str().unwrap().contains(reason), "{gpu}");
    }
}

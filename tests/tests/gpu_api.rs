//! The Rust API on device memory. It needs a separate process, because it loads the mock driver.

use std::ptr::{self, slice_from_raw_parts_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use libloading::Library;
use tandem_api::{Collectives, Config, Layout, Operation, Spread, Stream, View, ViewMut, World};
use tandem_tests::{OPEN_MPI, program};

#[test]
fn operations_wait_for_the_given_stream() {
    // SAFETY: the mock has no initializer.
    let driver = unsafe { Library::new(program::build_cuda_mock().join("libcuda.so.1")) }.unwrap();
    let call_driver = |name: &str, [a, b, c, d]: [usize; 4]| {
        type Call = unsafe extern "C" fn(usize, usize, usize, usize) -> i32;
        // SAFETY: each of these takes up to four words, and the test passes valid ones.
        assert_eq!(unsafe { driver.get::<Call>(name.as_bytes()).unwrap()(a, b, c, d) }, 0, "{name}");
    };
    let mut config = Config::new(0, 1);
    config.library_folder = Some(OPEN_MPI.join("lib"));
    config.set("interface", "lo").unwrap().set("cuda", "1").unwrap();
    let world = World::join(config, |local| Ok(local.to_vec())).unwrap();

    let (mut stream, mut memory, unblock_count, new_values) = (0usize, 0usize, AtomicU32::new(0), [1u32, 2, 3, 4]);
    call_driver("cuStreamCreate", [(&raw mut stream).expose_provenance(), 1, 0, 0]);
    call_driver("cuMemAlloc_v2", [(&raw mut memory).expose_provenance(), 32, 0, 0]);
    call_driver("cuMemcpyAsync", [memory + 16, new_values.as_ptr().expose_provenance(), 16, stream]);
    call_driver("cuStreamWaitValue32_v2", [stream, unblock_count.as_ptr().expose_provenance(), 1, 0]);
    call_driver("cuMemcpyAsync", [memory, memory + 16, 16, stream]);

    let device = slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut::<u32>(memory), 4);
    let strided = world.datatype(Layout::vector(2, 1, 2, &Layout::bytes(4).unwrap()).unwrap());
    let (mut before, mut after, mut all) = ([9u32; 4], [0u32; 2], [0u32; 4]);
    // SAFETY: the stream and the memory are never freed, and only the stream's copy accesses the memory.
    unsafe {
        world.allgather(View::from_raw(device), &mut before).unwrap();
        let exchange = || {
            world.scope(|transfers| {
                transfers.send(strided.view_within(View::from_raw(device), 4, 1)?, 0, 0)?;
                transfers.receive(&mut after, 0, 0)?;
                assert!((0..100).all(|_| !transfers.progress()), "the send waits for the stream");
                unblock_count.store(1, Ordering::Release);
                Ok(())
            })
        };
        Stream::Given(stream).orders(exchange).unwrap();
        world.allgather(&[5u32, 6, 7, 8], ViewMut::from_raw(device)).unwrap();
        world.reduce_raw(Operation::Sum, device, Spread::All).unwrap();
        let scattered = slice_from_raw_parts_mut(device.cast::<u32>().wrapping_add(4), 4);
        world.reduce_scatter_raw(Operation::Sum, device, &[4], scattered).unwrap();
        world.allgather(View::from_raw(scattered), &mut all).unwrap();
    }
    assert_eq!((before, after, all), ([0; 4], [2, 4], [5, 6, 7, 8]));
}

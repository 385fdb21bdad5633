//! Compares the measured costs of the two ways to receive a long message from a core with a separate cache.
//!
//! Fragments always cross between the caches, so they slow down when other ranks load the memory system. A single copy
//! crosses only if its source was written since the last one. It is then the slower, so it is tried and timed.
//!
//! A cost is in nanoseconds per byte.

use std::time::{Duration, Instant};

/// The sum of the relative losses of single copies that starts a backoff. The first copies of a buffer find it in another
/// cache, and a copy may be preempted, so each counts as at most 1.
const MAX_LOSS: f32 = 4.5;
/// The multiple of the kernel's cost within the process up to which a single copy loses nothing.
const TOLERATED_SLOWDOWN: f32 = 1.25;
/// The same if fragments are cheaper than that cost. Only a sender with several receivers then prefers a single copy.
const TOLERATED_FAN_OUT_SLOWDOWN: f32 = 1.75;
/// The length of a backoff in message times, by the number of backoffs since single copy was last faster.
const BACKOFF_FACTORS: [f32; 3] = [16.0, 64.0, 256.0];
/// One message uses fragments after this many single copies, so that the cost of fragments stays current.
const COPIES_PER_PROBE: u16 = 64;
const BYTES_PER_SAMPLE: usize = 256 << 10;
/// The time of a shorter fragment is mostly the latency of its first line.
const MIN_SAMPLE_BYTES: usize = 16 << 10;

/// The nanoseconds that the kernel takes to copy cached memory within this process.
#[derive(Clone, Copy)]
pub struct KernelCosts {
    pub per_call: f32,
    pub per_byte: f32,
}

/// A moving average of the cost of writing, or of reading, a fragment.
#[derive(Default)]
pub struct FragmentCost {
    average: f32,
    bytes_until_sample: usize,
}

impl FragmentCost {
    /// Counts a fragment of `len` bytes, and returns whether to time it for [`Self::record_sample`].
    #[inline]
    pub fn is_sample_due(&mut self, len: usize) -> bool {
        self.bytes_until_sample = self.bytes_until_sample.saturating_sub(len);
        self.bytes_until_sample == 0 && len >= MIN_SAMPLE_BYTES
    }

    /// Returns the new average.
    pub fn record_sample(&mut self, kernel: KernelCosts, len: usize, time: Duration) -> f32 {
        // A sample may include a page fault or a preemption.
        let cost = (time.as_nanos() as f32 / len as f32).min(2.0 * self.average.max(kernel.per_byte));
        self.average += (cost - self.average) / 4.0;
        self.bytes_until_sample = BYTES_PER_SAMPLE;
        self.average
    }
}

#[derive(Default)]
pub struct CopyCosts {
    pub read: FragmentCost,
    /// The cost of fragments for the latest message.
    pipeline_cost: f32,
    loss: f32,
    /// The single copies since the latest probe or backoff.
    copy_count: u16,
    backoff_count: usize,
    backoff: Option<Backoff>,
}

struct Backoff {
    end: Instant,
    /// Much longer messages than the slow one are other buffers.
    exempt_len: usize,
}

impl CopyCosts {
    /// Estimates the cost of fragments from a sender that writes them at `write_cost`, and multiplies it by `weight`. In an
    /// exchange, each rank both writes and reads.
    pub fn set_pipeline_cost(&mut self, write_cost: f32, is_exchange: bool, weight: f32) {
        let read_cost = self.read.average;
        self.pipeline_cost = weight * if is_exchange { read_cost + write_cost } else { read_cost.max(write_cost) };
    }

    /// Counts a message of `len` bytes, and returns whether it may use a single copy.
    pub fn begin_message(&mut self, len: usize, now: Instant) -> bool {
        self.backoff.take_if(|backoff| backoff.end <= now);
        if self.copy_count >= COPIES_PER_PROBE {
            (self.copy_count, self.backoff_count, self.read.bytes_until_sample) = (0, 0, 0);
            return false;
        }
        len >= self.get_backoff_len()
    }

    pub fn record_single_copy(&mut self, kernel: KernelCosts, len: usize, start: Instant, time: Duration) {
        let is_fan_out = self.pipeline_cost <= kernel.per_byte;
        let slowdown = if is_fan_out { TOLERATED_FAN_OUT_SLOWDOWN } else { TOLERATED_SLOWDOWN };
        let limit = self.pipeline_cost.max(kernel.per_byte * slowdown) * len as f32 + kernel.per_call;
        self.loss = (self.loss + (time.as_nanos() as f32 / limit - 1.0).min(1.0)).max(0.0);
        self.copy_count += 1;
        if self.loss >= MAX_LOSS {
            let duration = Duration::from_nanos((limit * BACKOFF_FACTORS[self.backoff_count]) as u64);
            self.backoff = Some(Backoff { end: start + time + duration, exempt_len: len.saturating_mul(4) });
            self.backoff_count = (self.backoff_count + 1).min(BACKOFF_FACTORS.len() - 1);
            (self.loss, self.copy_count) = (0.0, 0);
        }
    }

    /// The length from which a single copy is likely to be faster. It is a power of two, so that it rarely changes.
    pub fn find_min_single_copy_len(&self, get_kernel_costs: impl FnOnce() -> KernelCosts) -> Option<usize> {
        let kernel = (self.read.average > 0.0).then(get_kernel_costs)?;
        let gain = self.pipeline_cost - kernel.per_byte;
        let len = (gain > 0.0).then(|| (kernel.per_call / gain) as usize)?;
        len.max(self.get_backoff_len()).checked_next_power_of_two()
    }

    fn get_backoff_len(&self) -> usize {
        self.backoff.as_ref().map_or(0, |backoff| backoff.exempt_len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: KernelCosts = KernelCosts { per_call: 1000.0, per_byte: 0.1 };
    const LEN: usize = 1 << 20;

    fn compute_time(cost: f32) -> Duration {
        Duration::from_nanos((cost * LEN as f32) as u64)
    }

    /// A receiver with a simulated clock.
    struct Receiver {
        costs: CopyCosts,
        now: Instant,
    }

    impl Receiver {
        fn new() -> Self {
            Self { costs: CopyCosts::default(), now: Instant::now() }
        }

        /// Simulates `count` consecutive messages of `LEN` bytes, and returns the number of single copies.
        fn receive_messages(&mut self, count: usize, fragment_cost: f32, single_copy_cost: f32) -> usize {
            let Self { costs, now } = self;
            let receive_message = |_: &usize| {
                let is_preferred = costs.find_min_single_copy_len(|| KERNEL).is_some_and(|len| len <= LEN);
                costs.set_pipeline_cost(0.0, false, 1.0);
                let is_single_copy = costs.begin_message(LEN, *now) && is_preferred;
                let time = compute_time(if is_single_copy { single_copy_cost } else { fragment_cost });
                if is_single_copy {
                    costs.record_single_copy(KERNEL, LEN, *now, time);
                } else if costs.read.is_sample_due(LEN) {
                    costs.read.record_sample(KERNEL, LEN, time);
                }
                *now += time;
                is_single_copy
            };
            (0..count).filter(receive_message).count()
        }
    }

    #[test]
    fn fast_fragments_are_never_replaced() {
        let mut receiver = Receiver::new();
        assert_eq!(receiver.receive_messages(100, 0.05, 0.1), 0);
        receiver.costs.read.record_sample(KERNEL, LEN, Duration::from_secs(1));
        assert_eq!(receiver.receive_messages(100, 0.05, 0.1), 0, "one preempted sample changed the method");
    }

    #[test]
    fn single_copy_is_used_while_fragments_are_slower() {
        let mut receiver = Receiver::new();
        assert!(receiver.receive_messages(1000, 0.2, 0.1) > 970);
        receiver.receive_messages(400, 0.05, 0.1);
        assert_eq!(receiver.receive_messages(100, 0.05, 0.1), 0);
    }

    #[test]
    fn slow_single_copy_is_rarely_retried_until_it_is_faster() {
        let mut receiver = Receiver::new();
        assert!((10..60).contains(&receiver.receive_messages(2000, 0.2, 0.5)));
        assert!(receiver.receive_messages(1000, 0.2, 0.1) > 700);
    }

    #[test]
    fn backoff_ends_while_the_program_does_other_work() {
        let mut receiver = Receiver::new();
        receiver.receive_messages(200, 0.2, 0.5);
        assert_eq!(receiver.receive_messages(10, 0.2, 0.1), 0);
        receiver.now += Duration::from_secs(1);
        assert_eq!(receiver.receive_messages(10, 0.2, 0.1), 9);
    }

    #[test]
    fn exchange_adds_the_costs_of_reading_and_writing() {
        let mut receiver = Receiver::new();
        receiver.receive_messages(100, 0.07, 0.1);
        let min_lens = [false, true].map(|is_exchange| {
            receiver.costs.set_pipeline_cost(0.07, is_exchange, 1.0);
            receiver.costs.find_min_single_copy_len(|| KERNEL)
        });
        assert_eq!(min_lens, [None, Some(32 << 10)]);
    }
}

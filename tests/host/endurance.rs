//! A host that runs for a long time.

use stream_executor::DType::F32;
use stream_executor::{ProgramBuilder, Tensors};

use crate::support::{cpu, heap_bytes, is_alone};

#[test]
fn a_million_executions_leave_memory_flat() {
    const BATCH: usize = 10_000;
    /// Queues grow to the most that they have held. A byte for each execution would be four times this.
    const SLACK_BYTES: usize = 250_000;
    if !is_alone() {
        return;
    }
    let p = ProgramBuilder::new();
    let total = p.state("total", F32, [1]);
    total.assign(total + p.input("x", F32, [1]));
    p.output("y", total);
    let device = cpu();
    let mut executable = p.build().unwrap().initialize(&device, &Tensors::new()).unwrap();
    let (x, mut y) = (device.upload(&[1.0f32]).unwrap(), device.zeros(F32, 1).unwrap());
    let streams = [(); 2].map(|()| device.stream().unwrap());

    // The host never waits within a batch, and each change of stream needs an event.
    let mut batch = |number: usize| {
        for index in 0..BATCH {
            let stream = &streams[index / 100 % 2];
            executable.execute(stream, &[("x", &x)], &mut [("y", &mut y)]).unwrap();
        }
        assert_eq!(y.to_vec::<f32>().unwrap(), [(number * BATCH) as f32]);
        (heap_bytes(), device.memory_stats().in_use)
    };
    let (heap, in_use) = batch(1);
    for number in 2..=1_000_000 / BATCH {
        let (heap_now, in_use_now) = batch(number);
        assert!(
            heap_now <= heap + SLACK_BYTES,
            "{heap} bytes grew to {heap_now} by batch {number}"
        );
        assert_eq!(in_use_now, in_use);
    }
}

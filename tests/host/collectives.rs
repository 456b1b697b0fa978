//! The answers of collectives, and of copies between devices, on the CPU.

use stream_executor::DType::{F32, I32};
use stream_executor::{Combine, Descriptor, Error, Layout, ProgramBuilder, Replicas, Tensors};
use stream_executor_examples::denoiser::{self, Picture};

use crate::support::{allocations, cpu, cpus, execute, hold, mock, on_threads, summing};

#[test]
fn each_collective_gives_each_replica_its_share() {
    let p = ProgramBuilder::new();
    // Element [i, j] of replica r is 100r + 10i + j, seen through a view that has to be staged.
    let r = p.input("x", F32, [1]);
    let x = p
        .map("100 * r + index(0) + 10 * index(1)", &[("r", r.broadcast([2, 3]))])
        .emit()
        .transpose();
    p.output("sum", x.all_reduce(Combine::Sum));
    p.output("mean", x.all_reduce(Combine::Mean));
    p.output("max", (x * -1.0).all_reduce(Combine::Max));
    p.output("gathered", x.at(0, 1).cast(I32).all_gather(3).cast(F32));
    p.output("scattered", x.reduce_scatter(Combine::Sum));
    p.output("root", x.broadcast_from(2));
    let program = p.build().unwrap();

    let replicas = program.initialize_replicas(&Replicas::new(cpus(3)), &Tensors::new()).unwrap();
    on_threads(replicas, |mut replica| {
        let device = replica.device().clone();
        let (rank, base) = (device.rank() as f32, [0.0f32, 1.0, 10.0, 11.0, 20.0, 21.0]);
        let expected = [
            ("sum", base.map(|value| 300.0 + 3.0 * value).to_vec()),
            ("mean", base.map(|value| 100.0 + value).to_vec()),
            ("max", base.map(|value| -value).to_vec()),
            ("gathered", vec![10.0, 11.0, 110.0, 111.0, 210.0, 211.0]),
            ("scattered", vec![300.0 + 30.0 * rank, 303.0 + 30.0 * rank]),
            ("root", base.map(|value| 200.0 + value).to_vec()),
        ];
        let mut outputs = expected
            .each_ref()
            .map(|(name, values)| (*name, device.zeros(F32, values.len()).unwrap()));
        let (stream, x) = (device.stream().unwrap(), device.upload(&[rank]).unwrap());
        let mut writes = outputs.each_mut().map(|(name, buffer)| (*name, buffer));
        assert_eq!(allocations(|| replica.execute(&stream, &[("x", &x)], &mut writes).unwrap()), 0);
        for ((name, found), (_, expected)) in outputs.iter().zip(&expected) {
            assert_eq!(&found.to_vec::<f32>().unwrap(), expected, "{name}");
        }
    });
}

#[test]
fn a_lone_device_is_a_group_of_one() {
    let mut alone = summing(2).initialize(&cpu(), &Tensors::new()).unwrap();
    assert_eq!(execute(&mut alone, &[1.0, 2.0]).unwrap(), [1.0, 2.0]);
}

#[test]
fn connected_devices_launch_a_plan_in_place() {
    let len = 100_003;
    on_threads(Replicas::new(cpus(4)).connect().unwrap(), |device| {
        let sum = Descriptor::new("all_reduce").in_place("x", "out", Layout::dense(F32, [len]));
        let plan = device.collectives().unwrap().plan(&sum.set("mode", "sum")).unwrap();
        let values: Vec<_> = (0..len).map(|i| (i + device.rank()) as f32).collect();
        let mut x = device.upload(&values).unwrap();
        device.stream().unwrap().launch(&plan, &[], &mut [("out", &mut x)]).unwrap();
        assert!(x.to_vec::<f32>().unwrap().into_iter().eq((0..len).map(|i| (4 * i + 6) as f32)));
    });
}

#[test]
fn a_program_for_another_number_of_replicas_is_refused() {
    for (root, gathered) in [(2, 2), (0, 3)] {
        let p = ProgramBuilder::new();
        p.output("y", p.input("x", F32, [1]).broadcast_from(root).all_gather(gathered));
        let replicas = Replicas::new(cpus(2));
        let error = p.build().unwrap().initialize_replicas(&replicas, &Tensors::new()).unwrap_err();
        assert_eq!(error.code(), "invalid-program", "{error}");
    }
}

#[test]
fn a_list_of_devices_that_cannot_form_a_group_is_refused() {
    let device = cpu();
    for devices in [vec![], vec![device.clone(), device.clone()], vec![device, mock().1]] {
        let refused = summing(1).initialize_replicas(&Replicas::new(devices), &Tensors::new());
        assert!(matches!(refused, Err(Error::InvalidArgument { .. })), "{refused:?}");
    }
}

#[test]
fn a_copy_from_another_device_keeps_its_order_and_its_source() {
    let [from, to] = cpus(2).try_into().unwrap();
    let (writer, reader) = (from.stream().unwrap(), to.stream().unwrap());
    let (values, mut source) = (from.upload(&[1, 2, 3]).unwrap(), from.zeros(I32, 3).unwrap());
    let mut copy = to.zeros(I32, 3).unwrap();

    let release = hold(&writer);
    writer.copy(&mut source, &values).unwrap();
    reader.copy(&mut copy, &source).unwrap();
    writer.zero(&mut source).unwrap();
    drop((source, values, from, release));
    assert_eq!(copy.to_vec::<i32>().unwrap(), [1, 2, 3]);

    let foreign = copy.to_device(&mock().1).unwrap();
    assert_eq!(foreign.to_vec::<i32>().unwrap(), [1, 2, 3]);
    assert!(matches!(reader.copy(&mut copy, &foreign), Err(Error::InvalidArgument { .. })));
}

#[test]
fn four_replicas_learn_the_weights_that_one_device_learns_from_the_whole_batch() {
    let values = (0..48 * 48 * 3)
        .map(|i| 0.4 * ((i / 3 % 48 + i % 3) as f32 / 5.0 + (i / 144) as f32 / 9.0).sin());
    let photo = Picture { values: values.collect(), width: 48 };
    let initial = denoiser::initial_weights().unwrap();
    let train = |count: usize| {
        let step = denoiser::training_step(4 / count).unwrap();
        let replicas = step.initialize_replicas(&Replicas::new(cpus(count)), &initial).unwrap();
        on_threads(replicas, |replica| {
            let mut losses = Vec::new();
            let note = |_, loss| {
                losses.push(loss);
                Ok(())
            };
            let weights = denoiser::train(replica, &photo, 4 / count, 20, note).unwrap();
            assert!(losses[19] < 0.5 * losses[0], "{losses:?}");
            weights.to_vec::<f32>().unwrap()
        })
    };
    let distance =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);

    let (whole, split) = (train(1).remove(0), train(4));
    assert!(split.iter().all(|weights| *weights == split[0]));
    let moved = distance(&whole, &initial.get("weights").unwrap().to_vec().unwrap());
    let apart = distance(&whole, &split[0]);
    assert!(moved > 0.02 && apart < 1e-5, "moved by {moved}, and apart by {apart}");
}
